"""Progress bars, on standard error, for work that turns out to be long."""

from tqdm.auto import tqdm


def progress(what: str, total: int, unit: str, enabled: bool = True) -> tqdm:
    """A bar that appears after two seconds. TQDM_DISABLE=1 turns all of them off."""
    options = {} if enabled else {"disable": True}
    return tqdm(
        desc=what, total=total, unit=unit, unit_scale=total > 9999, delay=2, mininterval=0.5, leave=False, **options
    )
