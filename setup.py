"""Builds the fork: upstream's wheel, the patch series, our files and our kernels."""

import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

# PEP 517 keeps the project's folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import distribution, upstream
from tools.common import ROOT

flavour = distribution.Flavour.from_env()


class Assemble(build_py):
    def run(self) -> None:
        if self.editable_mode:
            sys.exit("error: editable installs cannot work here: use `make install`")
        flavour.assemble(Path(self.build_lib))


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


# Left in the checkout, one flavour's files would leak into the next build, and its
# egg-info would tell vLLM the wrong platform.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        name="vllm",
        version=flavour.version,
        description="vLLM with Proof of Compute",
        long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
        long_description_content_type="text/markdown",
        license_expression="Apache-2.0",
        python_requires=upstream.metadata(upstream.wheel())["Requires-Python"],
        packages=["vllm"],
        setup_requires=flavour.build_requirements(),
        install_requires=flavour.requirements(),
        extras_require=distribution.extras(),
        entry_points=distribution.entry_points(),
        distclass=BinaryDistribution,
        cmdclass={"build_py": Assemble},
        options={
            "build": {"build_base": scratch},
            "bdist_wheel": {"py_limited_api": "cp311"},
            **({} if "sdist" in sys.argv else {"egg_info": {"egg_base": scratch}}),
        },
    )
