"""`uavkernels models`. It imports torch only when it runs."""

from uavkernels.cli.printing import console, say, table


def models() -> None:
    """List the models that can be trained, and the bundled weights."""
    from uavkernels.models.catalog import PRESETS
    from uavkernels.models.tensor_file import read_tensors
    from uavkernels.models.weights import BUNDLED, build_outline, locate
    from uavkernels.runtime.card import ModelCard

    presets = table("model", "for", "input", "parameters", text_columns=3)
    for name, (config, recipe, purpose) in PRESETS.items():
        network = build_outline(config.replace(num_classes=1), fused=False).deployable()
        count = sum(parameter.numel() for parameter in network.parameters())
        height, width = recipe.size
        shape = f"{width}x{height} {'tiles' if recipe.tiled else 'whole'}"
        presets.add_row(name, purpose, shape, f"{count / 1e6:.1f} M")

    bundled = table("weights", "for", "classes", "size", text_columns=3)
    for name, purpose in BUNDLED.items():
        file = locate(name)
        _, card = read_tensors(file, ModelCard)
        classes = ", ".join(category.name for category in card.classes)
        bundled.add_row(name, purpose, classes, f"{file.stat().st_size / 1e6:.1f} MB")

    for listing in (presets, bundled):
        listing.columns[0].no_wrap = True  # A name is there to be copied.
    say("Models to train, sized here for one class: uavkernels train DATA --model NAME")
    console.print(presets)
    say("Bundled weights: uavkernels predict SOURCE --weights NAME")
    console.print(bundled)
