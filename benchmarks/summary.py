"""The benchmarks' results as Markdown tables."""

import statistics
from collections import defaultdict

TIMES = "\N{MULTIPLICATION SIGN}"
SHORT_NAMES = {
    "multi_kernel_depthwise_conv2d": "depthwise",
    "fft_channel_attention": "FFT",
    "deformable_grid_sample": "sampling",
    "multi_scale_deformable_attention": "deformable",
    "multi_head_attention": "attention",
    "sliced_attention": "sliced",
    "sliced_linear": "linear",
    "sliced_layer_norm": "LayerNorm",
    "fused_conv2d": "convolution",
}
# The page that each table of rows is on.
ROW_TABLES = {
    "calls": "gpu.md",
    "throughput": "gpu.md",
    "raster positions": "rasters.md",
    "raster times": "rasters.md",
}
# A case of the sweep is a loss if PyTorch takes at least this long, and we fall below this ratio.
LEAST_SECONDS, LEAST_RATIO = 2e-4, 0.9


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def _against(seconds, rival):
    if rival not in seconds:
        return ""
    return f"{_figure(1000 * seconds[rival])} ({seconds[rival] / seconds['ours']:.2f}{TIMES})"


def _rivals(results):
    return list(dict.fromkeys(n for result in results for n in result["seconds"] if n != "ours"))


def _op_table(title, results):
    rivals = _rivals(results)
    header = [title, f"{results[0]['backend']}, ms", *rivals, "GFLOP/s", "GB/s", "roofline", "MB"]
    rows = []
    for result in results:
        seconds = result["seconds"]
        rows.append(
            [
                f"{short_name(result)} {result['case']}",
                _figure(1000 * seconds["ours"]),
                *(_against(seconds, rival) for rival in rivals),
                *(
                    f"{result[amount] / seconds['ours'] / 1e9:,.0f}"
                    for amount in ("flops", "bytes")
                ),
                f"{result['least_seconds'] / seconds['ours']:.0%}",
                "" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 1e6:.1f}",
            ]
        )
    return table(header, rows)


def short_name(result):
    return SHORT_NAMES[result["op"]]


def _growth_table(results):
    small, large = (
        {(r["case"], r["direction"]): r for r in results if r["area"] == area}
        for area in ("papers", "tenfold")
    )
    rows = []
    for key in filter(small.__contains__, large):
        time = large[key]["seconds"]["ours"] / small[key]["seconds"]["ours"]
        memory = (large[key]["peak_bytes"] or 0) / max(1, small[key]["peak_bytes"] or 0)
        best = large[key]["seconds"]["best"] / large[key]["seconds"]["ours"]
        figures = [f"{ratio:.1f}{TIMES}" for ratio in (time, memory, best)]
        rows.append([f"{short_name(small[key])} {key[0]}", key[1].replace("_", " "), *figures])
    header = ["at ten times the area", "pass", "time grows", "memory grows", "speed-up over best"]
    return table(header, rows) if rows else ""


def op_tables(results, areas=("papers", "tenfold")):
    by_hardware, parts = defaultdict(list), []
    for result in results:
        if "op" in result and result["area"] != "sweep":
            by_hardware[result["is_cpu"]].append(result)
    for measured in by_hardware.values():
        first = measured[0]
        parts.append(
            f"Measured on {first['hardware']}, in {first['dtype']} at batch {first['batch']}."
        )
        for area in areas:
            for direction in ("forward", "with_backward"):
                title = direction.replace("_", " ") + ", tenfold" * (area == "tenfold")
                rows = [r for r in measured if (r["area"], r["direction"]) == (area, direction)]
                parts += [_op_table(title, rows)] if rows else []
        parts.append(_growth_table(measured))
    return "\n\n".join(filter(None, parts))


def _over_best(result):
    return result["seconds"]["best"] / result["seconds"]["ours"]


def sweep_tables(results):
    """Return each op's range of speed-ups over its best rival, and then every loss."""
    swept = [result for result in results if result.get("area") == "sweep"]
    if not swept:
        return ""
    counted = [result for result in swept if result["seconds"]["best"] >= LEAST_SECONDS]
    ratios, rows = defaultdict(list), []
    for result in counted:
        ratios[short_name(result), result["direction"].replace("_", " ")].append(_over_best(result))
    for key, values in sorted(ratios.items()):
        figures = min(values), statistics.median(values), max(values)
        rows.append([*key, str(len(values)), *(f"{ratio:.2f}{TIMES}" for ratio in figures)])
    losses = sorted((r for r in counted if _over_best(r) < LEAST_RATIO), key=_over_best)
    parts = [
        f"Measured on {swept[0]['hardware']}, in {swept[0]['dtype']}. "
        f"Of {len(swept)} cases, {len(counted)} take PyTorch {1000 * LEAST_SECONDS} ms or more, "
        f"and {len(losses)} of those are under {LEAST_RATIO}{TIMES}.",
        table(["sweep", "pass", "cases", "least", "median", "most"], rows),
    ]
    for direction in ("forward", "with_backward"):
        if lost := [result for result in losses if result["direction"] == direction]:
            parts.append(_op_table(f"losses, {direction.replace('_', ' ')}", lost))
    return "\n\n".join(parts)


def row_table(results, name):
    """Return the table of the rows that were recorded under this name."""
    own = [result for result in results if result.get("table") == name]
    if not own:
        return ""
    rows = [list(result["row"].values()) for result in own]
    return f"Measured on {own[0]['hardware']}.\n\n{table(list(own[0]['row']), rows)}"


def model_tables(results):
    by_task = defaultdict(list)
    for result in results:
        if "model" in result:
            by_task[result["is_cpu"], result["task"]].append(result)
    parts = []
    for (_, task), measured in by_task.items():
        rivals = _rivals(measured)
        rows = [
            [
                f"`{result['model']}`",
                _figure(1000 * result["seconds"]["ours"]),
                *(_against(result["seconds"], rival) for rival in rivals),
            ]
            for result in measured
        ]
        parts.append(f"Measured on {measured[0]['hardware']}.")
        parts.append(table([task, "ours, ms", *rivals], rows))
    return "\n\n".join(parts)
