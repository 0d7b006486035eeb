"""How a command on one image hands over its tree."""

import json
from dataclasses import dataclass

from virreq_sdk.batch.results import Files
from virreq_sdk.formats import tree_file
from virreq_sdk.tree import Scene


@dataclass(frozen=True)
class Result(Files):
    def deliver(self, scene: Scene, as_json: bool) -> None:
        """Write the files, and print the tree."""
        self.check()  # again, since somebody may have saved there while the models ran
        if self.tree:
            scene.save(self.tree)
        self.draw(scene)
        if as_json:
            print(json.dumps({"files": self.names(), **tree_file.to_dict(scene)}), flush=True)
        else:
            print_tree(self, scene)


def print_tree(files: Files, scene: Scene, verb: str = "Wrote") -> None:
    written = " and ".join(map(str, filter(None, [files.tree, files.picture])))
    print(f"{files.source}\n{scene}" + f"\n{verb} {written}" * bool(written), flush=True)
