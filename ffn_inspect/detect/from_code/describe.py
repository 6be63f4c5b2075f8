"""Describe one FFN from the projections that a forward made: its names, shape, form and evidence."""

from os.path import commonprefix

from ffn_inspect.detect.evidence import Decision, Evidence
from ffn_inspect.detect.from_code.compositions import logical_name
from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.factors import factor_in
from ffn_inspect.detect.from_code.formula import Formula, NotFollowedError, OddFormError, formula_of
from ffn_inspect.detect.from_code.found import CodeFfn, Shape, Size
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, Matrix
from ffn_inspect.detect.from_code.interpreter.values import (
    Term,
    Value,
    is_term,
    keys_of,
    terms_in,
)
from ffn_inspect.detect.from_code.surroundings import (
    ends_a_way,
)
from ffn_inspect.detect.from_code.unread import is_channelwise, is_part_of_a_projection, odd_structure
from ffn_inspect.detect.from_code.unusual_projections import with_unusual_projections
from ffn_inspect.detect.names import Names, matrix_names
from ffn_inspect.forms import Form
from ffn_inspect.wording import printable


def ffn_ending_in(machine: Machine, uses: list[Term], contents: Contents, result: Value) -> Held | None:
    """`uses` are the projections by one matrix. `None` if that matrix is no down projection."""
    down: Matrix = uses[0].args[1]
    upstream = list(terms_in([use.args[0] for use in uses], stop=ends_a_way))
    machine.spend_on(upstream)
    feeding = [term.args[1] for term in upstream if term.op == "project"]
    ups = [up for up in feeding if up.parameter in contents.matrices and _chains(up, down)]
    # What follows a choice among experts, and is no expert, widens as it leads back from their latent space.
    is_expert = down.experts or "*" in contents.matrices[down.parameter]
    has_experts = any("*" in path for path in contents.matrices.values())
    follows_experts = any(matrix.experts for matrix in feeding) or (
        has_experts and any(term.op == "topk" for term in upstream)
    )
    if not ups or (follows_experts and not is_expert and down.inputs <= down.outputs):
        return None
    try:
        formula = formula_of(machine, uses)
        if not all(m.parameter in contents.matrices and _chains(m, down) for m in (formula.gate, formula.up) if m):
            raise NotFollowedError(f"at {uses[0].place}, the projections do not fit one another")
    except NotFollowedError as error:
        if is_part_of_a_projection(down, ups, feeding, contents):
            return None
        gate, up = _by_name(contents, ups, down)
        path, names = _named(contents, gate, up, down)
        structure = odd_structure(down, feeding, upstream, contents)
        doubt = f"no form names what {uses[0].place} takes: {structure}" if structure else str(error)
        is_odd = structure is not None or isinstance(error, OddFormError)
        ffn = CodeFfn(
            path=path,
            names=names,
            shape=None,
            decision=Decision(Form(None, None), doubts=(printable(doubt),)),
            has_odd_form=is_odd,
            has_odd_structure=structure is not None,
            is_channelwise=is_odd and down.inputs > down.outputs and is_channelwise(upstream),
            down_sizes=(int(down.outputs), int(down.inputs)),
        )
        held = Held(ffn, (down.parameter, *(each.parameter for each in ups)))
        return with_unusual_projections(held, {"gate": gate, "up": up, "down": down}, contents)
    path, names = _named(contents, formula.gate, formula.up, down)
    ffn = CodeFfn(
        path=path,
        names=names,
        shape=_shape(formula, down, contents),
        decision=_decision(formula, names),
        norm=formula.norm,
        has_side_step=formula.has_side_step,
        factors=formula.factors,
        output_scale=_output_scale(result, uses),
    )
    held = Held(ffn, tuple(matrix.parameter for matrix in (down, formula.up, formula.gate) if matrix))
    return with_unusual_projections(held, {"gate": formula.gate, "up": formula.up, "down": down}, contents)


def _by_name(contents: Contents, ups: list[Matrix], down: Matrix) -> tuple[Matrix | None, Matrix]:
    """Gate and up, where the flow of data could not tell them. Those two have one size, and are listed as down is."""
    names = {contents.matrices[up.parameter]: up for up in ups}
    narrowest, is_listed = min(up.outputs for up in ups), "*" in contents.matrices[down.parameter]
    names = {name: up for name, up in names.items() if up.outputs == narrowest}
    names = {name: up for name, up in names.items() if ("*" in name) == is_listed} or names
    first, *others = (names[name] for name in sorted(names, key=lambda name: ("gate" not in name, name)))
    return (first, others[0]) if len(others) == 1 else (None, first)


def _chains(up: Matrix, down: Matrix) -> bool:
    return up.inputs == down.outputs and up.outputs in (down.inputs, 2 * down.inputs)


def _named(contents: Contents, gate: Matrix | None, up: Matrix, down: Matrix) -> tuple[str, Names]:
    """The path that the matrices have in common, and their names within it."""
    weights = [f"module.{logical_name(matrix, contents)}" for matrix in (gate, up, down) if matrix]
    names = [name.partition(".")[2].split(".") for name in matrix_names(weights)]
    shared = commonprefix([words[:-1] for words in names])  # noqa: RUF071 - of words, not letters
    *gate_name, up_name, down_name = (".".join(words[len(shared) :]) for words in names)
    return ".".join(shared), Names(next(iter(gate_name), None), up_name, down_name)


def _size(value: int) -> Size:
    return Size(int(value), keys_of(value))


def _shape(formula: Formula, down: Matrix, contents: Contents) -> Shape:
    roles = {"gate": formula.gate, "up": formula.up, "down": down}
    biased = {role: contents.biased[matrix.parameter] for role, matrix in roles.items() if matrix}
    return Shape(
        hidden_size=_size(down.outputs),
        width=_size(down.inputs),
        experts=_size(down.experts) if down.experts else None,
        fused=formula.fused,
        transposed=(formula.up.transposed, down.transposed),
        is_end_to_end=down.is_end_to_end,
        biases=None if None in biased.values() else tuple(role for role in biased if biased[role]),
        built_at=str(down.parameter.place),
    )


def _decision(formula: Formula, names: Names) -> Decision[Form]:
    form = formula.form
    if not form.is_known:
        return Decision(form, doubts=(f"the activation is unknown: {formula.place} computes none of the known ones",))
    text = f"{formula.place} computes {form.formula}"
    if names.gate:
        text += f", with g from {names.gate}"
    elif formula.fused:
        text += f", with {names.up} split {formula.fused}"
    keys = dict.fromkeys(filter(None, (formula.activation_key, *formula.keys)))
    evidence = Evidence("code", printable(text)), *(Evidence("key", "", key) for key in keys)
    doubts = [printable(formula.doubt)] if formula.doubt else []
    if formula.norm and formula.norm.type == "other":
        doubts.append("what the norm before the down projection does is not followed")
    return Decision(form, evidence, tuple(doubts), formula.activation_key)


def _output_scale(result: Value, uses: list[Term]) -> float:
    """The constant by which a module multiplies its down projection, if that is all that it returns."""
    scale = 1.0
    while is_term(result, "mul", "div", *RESHAPES) and result.args:
        factor = 1.0 if result.op in RESHAPES else factor_in(result)
        if factor is None:
            return 1.0
        scale *= factor
        result = next((arg for arg in result.args if isinstance(arg, Term)), None)
    return scale if any(result is use for use in uses) else 1.0
