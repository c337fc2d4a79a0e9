"""Find an encoder's files, on the Hugging Face hub or in a local folder."""

from pathlib import Path

from histomark.encoders.local import is_local, local_folder, shared_name
from histomark.encoders.table import ENCODERS, EncoderRow, encoder_folder
from histomark.errors import InputError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def locate(name: str, row: EncoderRow | None, weights: str | None) -> tuple[str, Path]:
    """The name to record, and the folder to load from."""
    if row:
        return row.name, Path(weights) if weights else download(row.hub_id)
    if weights:
        return shared_name(name), encoder_folder(Path(weights))
    if Path(name).is_dir():
        return shared_name(name), encoder_folder(Path(name))
    if folder := local_folder(name):
        return name, encoder_folder(folder)
    if is_local(name):
        raise InputError(
            f"The encoder '{name}' was read from a folder that is not on this machine, or has "
            "moved. Give its folder with --weights."
        )
    hub_id = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in hub_id:
        raise InputError(
            f"There is no encoder or folder '{name}'. Give a folder, a hub id such as "
            f"timm/resnet50.a1_in1k, or one of: {', '.join(ENCODERS)}."
        )
    return hub_id, download(hub_id)


def download(hub_id: str) -> Path:
    """The folder that holds a hub model, fetched once and then served with no network."""
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    try:
        if cached := _cached(hub_id):
            return cached
        for name in WEIGHT_FILES:
            patterns = ["config.json", "preprocessor_config.json", name]
            folder = Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=patterns))
            if (folder / name).exists():
                break
    except HFValidationError:
        raise InputError(f"'{hub_id}' is neither a folder nor a hub id (owner/model).") from None
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        raise InputError(_remedy(hub_id, error)) from None
    return folder


def weights_file(folder: Path) -> Path:
    """The file of weights in a model folder."""
    found = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not found or not (folder / "config.json").is_file():
        raise InputError(
            f"{folder} is not an encoder's folder. It must hold config.json and "
            f"{' or '.join(WEIGHT_FILES)}, as `hf download OWNER/MODEL --local-dir FOLDER` writes."
        )
    return found[0]


def _cached(hub_id: str) -> Path | None:
    import huggingface_hub

    for name in WEIGHT_FILES:
        found = huggingface_hub.try_to_load_from_cache(hub_id, name)
        if isinstance(found, str) and Path(found).with_name("config.json").is_file():
            return Path(found).parent
    return None


def _remedy(hub_id: str, error: BaseException) -> str:
    # The hub client wraps a refusal in "not found in the cache".
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    offline = (
        f"With no access from this machine, run `hf download {hub_id} --local-dir FOLDER` "
        "elsewhere, copy the folder here and add --weights FOLDER."
    )
    if status in (401, 403):
        return (
            f"The hub refused '{hub_id}' (HTTP {status}). Check the name. If the model is gated, "
            f"request access at https://huggingface.co/{hub_id} and run `hf auth login` with a "
            f"token that may read gated repositories. {offline}"
        )
    if status == 404:
        return f"The hub has no model '{hub_id}'. `histomark encoders` lists the known ones."
    return f"Could not fetch '{hub_id}' from the hub ({type(error).__name__}). {offline}"
