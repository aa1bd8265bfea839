"""What published data sets need before any job starts. A dry run needs none of it."""

from importlib.util import find_spec
from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.study.dataset_copies import tell_jobs
from earthadapt.study.datasets import FOLDER, DatasetSource
from earthadapt.study.locations import DATA
from earthadapt.study.plan import Plan


def require_data(plan: Plan, outputs: set[Path], check_libraries: bool = True) -> None:
    """One message says how to get all that is missing."""
    study = plan.grid.study
    sources = {n: each for n, each in study.sources.items() if isinstance(each, DatasetSource)}
    if not sources:
        return
    due = [each for each in plan.artifacts if each.path in outputs]
    fetched = {path.relative_to(FOLDER).parts[0] for path in outputs if FOLDER in path.parents}
    faults, blocked = [], set()
    for name, source in sources.items():
        tasks = [task for task, settings in study.tasks.items() if settings.source == name]
        stores = [each for each in due if each.folder in [DATA / "tiles" / task for task in tasks]]
        data_set = source.data_set
        fetches = data_set.torchgeo_fetches and source.is_fetched and source.name in fetched
        uses_torchgeo = fetches or (stores and data_set.torchgeo_lists)
        if check_libraries and uses_torchgeo and not find_spec("torchgeo"):
            raise UserError(
                f"{plan.grid.file}: sources.{name}: needs torchgeo. Run `make encoders` in a "
                "clone, or install earthadapt with its `encoders` extra."
            )
        lacking = {
            store.path: missing
            for store in ([] if source.is_fetched else stores)
            if (missing := [path for copy in store.options["copies"] for path in copy.missing])
        }
        if lacking:
            first = next(iter(lacking.values()))[0]
            faults.append(f"sources.{name}: there is no {first}. {_remedy(source)}")
            blocked |= set(lacking)
    if faults:
        raise UserError(f"{plan.grid.file}: " + "\n".join([*faults, *_way_round(plan, blocked)]))
    tell_jobs(pair for source in sources.values() for pair in source.checksums.items())


def _remedy(source: DatasetSource) -> str:
    data_set, folder = source.data_set, source.location_of_files
    layout = ", ".join(data_set.needs).format(country="<country>")
    if data_set.by_hand:
        return (
            f"{data_set.title} has to be downloaded by hand ({data_set.licence}). "
            f"{data_set.by_hand}. Unzip it into {folder}/, which must then hold {layout}. For a "
            "copy elsewhere, give the source a `folder`."
        )
    holder = folder / "<country>" if data_set.countries else folder
    return f"{holder}/ must hold {layout}. Correct `folder`, or remove it to download the data."


def _way_round(plan: Plan, blocked: set[Path]) -> list[str]:
    """A task is held up by its own store, and by any that it is tested on."""
    held_up = {
        part
        for each in plan.artifacts
        if DATA in each.folder.parents and not blocked.isdisjoint(each.input_paths.values())
        for part in each.folder.relative_to(DATA).parts[1:2]
    }
    others = ", ".join(task for task in plan.grid.tasks if task not in held_up)
    return [f'To run without these data, add --config "tasks=[{others}]".'] if others else []
