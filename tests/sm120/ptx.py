"""Translate a kernel's PTX to a Python generator, which `machine` runs as a thread.

Registers hold raw bits. An instruction that is not listed is an error, never skipped.
"""

import re

BINARY = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^"}
COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Hints, and ordering that one interpreter thread has anyway.
NO_EFFECT = ("fence.", "prefetch.", "setmaxnreg.")
# A method of `Block`, and how many of the operands are results.
BLOCKING = {
    "bar.sync": ("barrier", 0),
    "shfl.sync.idx": ("shuffle", 1),
    "elect.sync": ("elect", 1),
    "ldmatrix.sync.aligned.x4.m8n8.shared.b16": ("load_matrices", 1),
    "mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X"
    ".m16n8k32.row.col.f32.e4m3.e4m3.f32.ue8m0": ("multiply", 1),
    "mbarrier.try_wait.parity": ("wait", 1),
}
IMMEDIATE = {
    "mbarrier.init": "init_barrier",
    "mbarrier.arrive.": "arrive",
    "cp.async.mbarrier.arrive.noinc": "arrive_after_copies",
    "cp.async.ca.shared.global": "copy",
    "cp.async.bulk.tensor.3d": "copy_tile",
}


def _value(text):
    if text[0] in "[{":
        parts = _split(text[1:-1])
        return _value(parts[0]) if len(parts) == 1 else _tuple(parts)
    if "|" in text:
        return _tuple(text.split("|"))
    if "+" in text:
        return "({} + {})".format(*map(_value, text.split("+")))
    if text.startswith("_Z"):
        return "block.params" if "_param_" in text else "block.SHARED_BASE"
    if text.startswith("%cluster_"):
        return "0"  # A cluster is one block.
    if text.startswith("0f"):
        return f"0x{text[2:]}"
    return text.replace("%", "").replace(".", "_").removesuffix("U")


def _tuple(parts):
    return f"({', '.join(map(_value, parts))})"


def _split(text):
    return [part.strip() for part in re.findall(r"\[.*?\]|\{.*?\}|[^,\s]+", text)]


def _read(value, kind):
    """As the number that the bits mean."""
    if kind == "pred":
        return value
    if kind == "f32":
        return f"to_float({value})"
    top = 1 << int(kind[1:]) - 1
    bits = f"({value} & {2 * top - 1})"
    return f"(({bits} ^ {top}) - {top})" if kind[0] == "s" else bits


def _arithmetic(op, modifiers, kind, sources):
    a, b, c, *_ = *(_read(source, kind) for source in sources), None, None
    if op in BINARY:
        return f"{a} {BINARY[op]} {b}"
    if op in ("mul", "mad", "fma"):
        product = f"({a} * {b} >> {kind[1:]})" if "hi" in modifiers else f"{a} * {b}"
        return f"{product} + {sources[2] if op == 'mad' else c}" if c else product
    return {
        "min": f"min({a}, {b})",
        "max": f"max({a}, {b})",
        "neg": f"-{a}",
        "not": f"{a} ^ {1 if kind == 'pred' else -1}",
        "shl": f"{a} << {sources[-1]}",
        "shr": f"{a} >> {sources[-1]}",
        "div": f"int({a} / {b})",
        "rem": f"{a} - int({a} / {b}) * {b}",
    }[op]


def _statement(name, operands):
    op, *modifiers = name.split(".")
    values = [_value(operand) for operand in operands]
    if name.startswith(NO_EFFECT):
        return "pass"
    for prefix, (method, num_results) in BLOCKING.items():
        if name.startswith(prefix):
            call = (
                f"yield from block.{method}(tid_x, {', '.join(values[num_results:])})"
            )
            return f"{values[0]} = {call}" if num_results else call
    for prefix, method in IMMEDIATE.items():
        if name.startswith(prefix):
            return f"block.{method}({', '.join(v for v in values if v != '_')})"
    if op == "ret":
        return "return"
    (target, *sources), kind = values, modifiers[-1]
    if op == "ld":
        count = len(_split(operands[0].strip("{}")))
        shared, size = "shared" in modifiers, int(kind[1:]) // 8
        call = f"block.load({sources[0]}, {size}, {count}, {shared})"
        return f"{target.strip('()')}, = {call}"
    if name in ("st.global.u32", "st.u32"):
        return f"block.store({target}, {sources[0]})"
    if op == "selp":
        return f"{target} = {sources[0]} if {sources[2]} else {sources[1]}"
    if op == "setp":
        a, b = (_read(source, kind) for source in sources)
        return f"{target} = {a} {COMPARE[modifiers[0]]} {b}"
    if name in ("cvt.rn.f16x2.f32", "cvt.rn.bf16x2.f32"):
        return f"{target} = round_pair({modifiers[1]!r}, {', '.join(sources)})"
    if op in ("mov", "cvta", "mapa") and "{" not in "".join(operands):
        return f"{target} = {sources[0]}"
    if op == "cvt":
        result, kind = _read(sources[0], kind), modifiers[0]
    else:
        result = _arithmetic(op, modifiers, kind, sources)
    if kind == "f32":
        return f"{target} = to_bits({result})"
    width = 1 if kind == "pred" else int(kind[1:]) * (2 if "wide" in modifiers else 1)
    return f"{target} = ({result}) & {(1 << width) - 1}"


def translate(entry):
    """The source of `thread(block, tid_x, ctaid_x, nctaid_x)`, from one `.entry`."""
    body = re.sub(r"//.*", "", entry[entry.index("\n{") :])
    body = re.sub(r"^\s*([$\w]+):(?!:)", r"\1:;", body, flags=re.MULTILINE)
    lines = [" ".join(line.split()).lstrip("{} ") for line in body.split(";")]
    lines = [line for line in lines if line and line[0] != "."]
    labels = [(line[:-1], at) for at, line in enumerate(lines) if line.endswith(":")]
    code = ["  if at == -1:"]
    for at, line in enumerate(lines):
        if line.endswith(":"):
            code += [f"   at = {at}", f"  if at == {at}:"]
            continue
        negated, guard, name, rest = re.fullmatch(
            r"(?:@(!?)(\S+) )?(\S+) ?(.*)", line
        ).groups()
        if name.startswith("bra"):
            # Inline assembly repeats its labels, each time in a scope of its own.
            places = [place for label, place in labels if label == rest]
            statement = f"at = {min(places, key=lambda p: abs(p - at))}; continue"
        else:
            statement = _statement(name, _split(rest))
        condition = f"if {'not ' * bool(negated)}{_value(guard)}: " if guard else ""
        code.append(f"   {condition}{statement}")
    # The compiler may copy a register that has no value yet.
    unset = " = ".join(sorted(set(re.findall(r"%([a-z]+\d+)", body))))
    head = ["def thread(block, tid_x, ctaid_x, nctaid_x):", f" {unset} = 0", " at = -1"]
    return "\n".join([*head, " while True:", *code])
