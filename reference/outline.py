"""The settings models that a study file can reach, in the order of the reference."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from earthadapt.agents.study import agent, archives, gym_settings, record_settings
from earthadapt.agents.study.schema import AgentStudy
from earthadapt.evaluation.settings import Bootstrap, Comparison, Examples, LocalLabels
from earthadapt.labels.settings import POINT_KINDS
from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.methods.settings import MethodSettings, PluginMethodSettings
from earthadapt.models.encoders import settings as encoders
from earthadapt.models.encoders.any_image_settings import ResizedSettings
from earthadapt.models.encoders.sentinel_settings import MultisensorSettings
from earthadapt.models.registry import ENCODER_KINDS
from earthadapt.report.settings import ReportOptions
from earthadapt.runtime.settings import PluginSettings, Settings
from earthadapt.sources.chips.settings import ChipPoints, ChipTask, PublishedChips
from earthadapt.sources.datasets.source import DatasetTask, FieldsTask
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.settings import Assets, CatalogueLayer
from earthadapt.sources.interface import TaskSettings
from earthadapt.sources.points import PointTask
from earthadapt.sources.rasters import settings as rasters
from earthadapt.sources.registry import SOURCE_KINDS
from earthadapt.sources.release.settings import ReleasedTask
from earthadapt.sources.table.settings import ColumnGroup, PublishedRows, TableTask
from earthadapt.study.schema import Machine, Study
from earthadapt.tiles.settings import SplitSettings, TileGrid
from earthadapt.tiles.shift_settings import Shift
from earthadapt.training.settings import LoggerSettings, Training

Model = type[Settings]


class Section(NamedTuple):
    heading: str
    model: Model
    kinds: tuple[str, ...] = ()  # the values of `kind` that choose this model


class Chapter(NamedTuple):
    heading: str
    model: Model | None = None
    sections: tuple[Section, ...] = ()


def _by_kind(noun: str, models: Mapping[str, Model]) -> tuple[Section, ...]:
    """Return a section for each model. Kinds that have the same model share one."""
    kinds = defaultdict(list)
    for kind, model in models.items():
        kinds[model].append(kind)
    return tuple(
        Section(f"{noun} " + " and ".join(f"`{name}`" for name in names), model, tuple(names))
        for model, names in kinds.items()
    )


SOURCES = _by_kind("Source", {name: kind.settings_class for name, kind in SOURCE_KINDS.items()})
TASKS = (
    Section("Task with a label raster", rasters.RasterTask),
    Section("Task with points", PointTask),
    Section("Task on a table", TableTask),
    Section("Task on chips", ChipTask),
    Section("Task of the release", ReleasedTask),
    Section("Task of a data set", DatasetTask),
    Section("Task of Fields of The World", FieldsTask),
)
POINTS = (
    *_by_kind("Points", POINT_KINDS),
    Section("Published field labels", PublishedRows),
    Section("Your own chips", ChipPoints),
    Section("Published chips", PublishedChips),
)
ENCODERS = (
    *_by_kind("Encoder", {name: kind.settings for name, kind in ENCODER_KINDS.items()}),
    Section("Your own encoder", encoders.PluginEncoderSettings),
)
METHODS = (
    *_by_kind("Method", {name: kind.settings for name, kind in METHOD_KINDS.items()}),
    Section("Your own method", PluginMethodSettings),
)

CHAPTERS = (
    Chapter("Top level", Study),
    Chapter(
        "`sources`",
        sections=(
            *SOURCES,
            Section("Grid", TileGrid),
            Section("Raster layer", rasters.RasterLayer),
            Section("Raster modality", rasters.ModalityLayer),
            Section("Raster download", rasters.Download),
            Section("Class selection", rasters.ClassSelection),
            Section("Tile filter", rasters.TileFilter),
            Section("Earth Engine assets", Assets),
            Section("Earth Engine layer", CatalogueLayer),
            Section("Table modality", ColumnGroup),
        ),
    ),
    Chapter("`tasks`", TaskSettings, (*TASKS, Section("Raster label", rasters.Label))),
    Chapter("`points`", sections=POINTS),
    Chapter("`splits`", SplitSettings),
    Chapter("`shifts`", Shift),
    Chapter(
        "`encoders`",
        encoders.EncoderSettings,
        (
            Section("Pretrained encoders", encoders.PretrainedSettings),
            Section("Encoders of several sensors", MultisensorSettings),
            Section("Encoders of resized tiles", ResizedSettings),
            *ENCODERS,
        ),
    ),
    Chapter("`methods`", MethodSettings, METHODS),
    Chapter("Plug-ins", PluginSettings),
    Chapter("`training`", Training),
    Chapter("`comparisons`", Comparison),
    Chapter("`local_labels`", LocalLabels),
    Chapter("`bootstrap`", Bootstrap),
    Chapter("`examples`", Examples),
    Chapter("`report`", ReportOptions),
    Chapter(
        "`machine`",
        Machine,
        (
            Section("`machine.logger`", LoggerSettings),
            Section("`machine.earth_engine`", Connection),
        ),
    ),
    Chapter(
        "Studies of agents",
        AgentStudy,
        (
            Section("`agents`", agent.Agent),
            Section("`archives`", archives.ArchiveSettings),
            Section("Archive series", archives.Series),
            Section("Archive labels", archives.LabelMap),
            Section("`views`", archives.ViewSettings),
            Section("`earthrecord`", record_settings.RecordSettings),
            Section("`earthrecord.limits`", record_settings.Limits),
            Section("`eogym`", gym_settings.GymSettings),
            Section("`eogym.detector`", gym_settings.DetectorSettings),
            Section("`eogym.server`", gym_settings.ToolServer),
            Section("`fine_tuning`", gym_settings.LoraSettings),
        ),
    ),
)
# The heading of each model's keys. `mean` has only those of every method, so chapters come last.
HEADINGS = {model: heading for chapter in CHAPTERS for heading, model, _ in chapter.sections}
HEADINGS |= {chapter.model: chapter.heading for chapter in CHAPTERS if chapter.model}
# Models among which `kind` chooses, by the name of their chapter.
CHOICES = {
    "sources": SOURCES,
    "points": POINTS,
    "encoders": ENCODERS,
    "methods": METHODS,
}
