"""Rules about the files and the index. The reader finds the problems; these weigh them and gather repeats."""

from ffn_inspect.checkpoint import ProblemKind
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import layers_of, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.formats.sharded.index import total_parameters
from ffn_inspect.wording import counted


def problems_of(context: Context, *kinds: ProblemKind) -> Outcomes:
    """One finding for each kind of problem, however many files have it."""
    for kind in kinds:
        if problems := [problem for problem in context.checkpoint.problems if problem.kind == kind]:
            first, *others = problems
            message = first.message
            if kind in ("duplicate_key", "broken_config"):
                message = some((problem.message for problem in problems), between="; ")
            elif others:
                message += f"; likewise {counted(len(others), 'more file')}: {some(other.file for other in others)}"
            tensors = tuple(name for problem in problems for name in context.gaps.tensors_of(problem))
            if layers := dict.fromkeys(layer for name in tensors for layer in layers_of(name)[:1]):
                message += f" (in {where(layers)})"
            yield Finding(message, first.hint, file=first.file, tensors=tensors)


@rule("FFN101", "error", "files")
def missing_shard(context: Context) -> Outcomes:
    """A shard that the index, the config or the numbering calls for is absent. Some engines start all the same, on
    uninitialised weights."""
    return problems_of(context, "missing_shard")


@rule("FFN102", "error", "files")
def wrong_file_size(context: Context) -> Outcomes:
    """A file is shorter or longer than its header says. A loader that maps it into memory may not notice."""
    return problems_of(context, "truncated", "trailing_bytes")


@rule("FFN103", "error", "files")
def lfs_pointer(context: Context) -> Outcomes:
    """A Git LFS pointer stands where the file should be."""
    return problems_of(context, "lfs_pointer")


@rule("FFN104", "error", "files")
def broken_header(context: Context) -> Outcomes:
    """A header, or a PyTorch file's zip directory or pickle, cannot be parsed; its offsets do not fit its shapes; or
    the parts of a split GGUF file do not match."""
    return problems_of(context, "broken_header", "oversized_header", "inconsistent_header")


@rule("FFN105", "warning", "files")
def unknown_dtype(context: Context) -> Outcomes:
    """A tensor has a dtype that safetensors 0.8 does not define, or a ggml type that is not read. Its size is taken
    from its offsets."""
    return problems_of(context, "unknown_dtype")


@rule("FFN106", "error", "files")
def broken_index(context: Context) -> Outcomes:
    """The index cannot be parsed as plain UTF-8, or promises tensors that no shard holds."""
    return problems_of(context, "broken_index", "missing_tensors")


@rule("FFN107", "error", "files")
def escaping_shard(context: Context) -> Outcomes:
    """The index or the config names a file outside the model's folder. That file is never opened."""
    return problems_of(context, "escaping_shard")


@rule("FFN108", "warning", "files")
def stale_index(context: Context) -> Outcomes:
    """The index is absent, or describes another save than the files. Loaders that take every file still work; those
    that follow the index may not."""
    return problems_of(context, "stale_index", "missing_index", "misplaced_tensors")


@rule("FFN109", "warning", "files")
def unindexed_tensors(context: Context) -> Outcomes:
    """A file or a tensor is not in the index, so only some loaders read it."""
    return problems_of(context, "unindexed_file", "unindexed_tensors")


@rule("FFN110", "warning", "files")
def duplicate_tensors(context: Context) -> Outcomes:
    """Two shards hold a tensor of one name, so the result depends on the loader. Overlays do this on purpose. The
    other rules follow the index."""
    return problems_of(context, "duplicate_tensors")


@rule("FFN111", "warning", "files")
def leftover_adapter(context: Context) -> Outcomes:
    """An adapter lies beside full weights, and some loaders apply it."""
    return problems_of(context, "leftover_adapter")


@rule("FFN112", "warning", "files")
def wrong_total(context: Context) -> Outcomes:
    """The index's `total_parameters`, which the Hub may show, is under half of the stored count or more than a tenth
    above it. Buffers, tied copies and layers that transformers does not build can explain a smaller gap."""
    checkpoint, index = context.checkpoint, context.checkpoint.index_file
    if not index or (stated := total_parameters(checkpoint.source, index)) is None:
        return
    if checkpoint.quantization or checkpoint.partial or checkpoint.problems:
        yield Skip("the parameters of a quantized or damaged checkpoint can be counted in several ways")
        return
    stored = sum(weight.elements for weight in checkpoint.weights)
    if not 0.5 * stored <= stated <= 1.1 * stored:
        message = f"{index} gives total_parameters = {stated:,}, but the tensors hold {stored:,}"
        yield Finding(message, "correct the index's metadata", file=index, expected=stored, found=stated)
