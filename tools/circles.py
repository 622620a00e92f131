"""A contract for import-linter: no circle of imports among our own files.

Its own contracts cannot say that. The installed `vllm` holds upstream's files too,
which import each other in circles, and ours lie among them.
"""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils

from tools.common import ROOT


def our_modules() -> set[str]:
    paths = (path.relative_to(ROOT) for path in ROOT.glob("vllm/**/*.py"))
    return {".".join(p.with_suffix("").parts).removesuffix(".__init__") for p in paths}


class NoCircles(Contract):
    ignored_imports = fields.SetField(fields.ImportExpressionField(), required=False)

    def check(self, graph: ImportGraph, verbose: bool, **_: Any) -> ContractCheck:
        contract_utils.remove_ignored_imports_and_report(
            graph,
            self.ignored_imports,  # type: ignore[arg-type]
            contract_utils.AlertLevel.NONE,
        )
        ours = our_modules()
        if unseen := ours - graph.modules:
            fault = f"not installed, or in no package: {', '.join(sorted(unseen))}"
            return ContractCheck(kept=False, metadata={"fault": fault})
        imports = {m: graph.find_modules_directly_imported_by(m) & ours for m in ours}
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            return ContractCheck(kept=False, metadata={"fault": circle})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(check.metadata["fault"])
