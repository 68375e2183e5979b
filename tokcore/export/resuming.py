"""Lets an export go on after the stages that an earlier attempt finished. What a stage writes follows from the plan."""

import posixpath
from typing import NamedTuple

from tokcore import storage
from tokcore.dataset.fixed_names import FolderContents
from tokcore.export.plan import HOME, ExportPlan
from tokcore.export.stage import Stage
from tokcore.export.stages import stages_of


class Progress(NamedTuple):
    stages: list[str]
    files: list[str]  # That they left.


def note_finished(plan: ExportPlan, stage: Stage) -> None:
    if stage.lasts:
        found = storage.list_files(plan.folder.at(HOME))
        plan.save({name: file.size for name, file in found.items() if plan.key in name}, f"finished-{stage.name}")


def progress_of(plan: ExportPlan, contents: FolderContents) -> Progress:
    """Up to the last finished stage whose files are all still there."""
    names = [stage.name for stage in stages_of(plan) if stage.lasts]
    for count in range(len(names), 0, -1):
        if (note := plan.path(kind := f"finished-{names[count - 1]}")) in contents:
            sizes = {posixpath.join(HOME, name): size for name, size in plan.load(dict[str, int], kind).items()}
            if all(path in contents and contents[path].size == size for path, size in sizes.items()):
                return Progress(names[:count], [*sizes, note])
    return Progress([], [])
