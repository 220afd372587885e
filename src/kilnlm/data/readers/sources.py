"""From a source to its inputs."""

import os

from kilnlm.config.data import Source
from kilnlm.data.readers.folders import choose_files
from kilnlm.data.readers.hub import hub_inputs, is_hub_source
from kilnlm.data.readers.inputs import FileInput, Input
from kilnlm.data.readers.listing import list_files, local_path
from kilnlm.data.readers.splits import saved_files
from kilnlm.runtime.errors import UserError


def find_inputs(source: Source, *, validation: bool = False) -> list[Input]:
    """The files of a `filled` source, in order. The start of each local one has been checked."""
    if is_hub_source(source.path):
        return [*hub_inputs(source, validation)]
    root = local_path(source.path)
    shards = saved_files(root, source, validation) if os.access(root, os.R_OK | os.X_OK) else None
    paths = shards or list_files(source.path)
    files = [FileInput.local(path, source) for path in paths]
    if not any(file.size for file in files):
        raise UserError(f"{source.path} is empty. Check the path, or write the data again.")
    if not shards and paths != [root]:
        files = choose_files(files, source)
    for file in files:
        if problem := file.layout().problem:
            raise UserError(problem)
    return [*files]
