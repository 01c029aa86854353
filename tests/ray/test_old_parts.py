"""Parts that the last release started go on reading the files that its agent wrote."""

from nodeagent.codec import Codec
from nodeagent.exec.progress import HeadNotice, write_json
from nodeagent.ray.config import Part, PartConfig, RayCluster
from nodeagent.ray.folder import RayFolder, StandbyFacts
from nodeagent.ray.legacy import OldHeadNotice, OldParts


def test_they_are_told_of_the_head_and_the_standbys_in_their_own_format(tmp_path):
    folder, config = RayFolder(tmp_path), PartConfig(Part.REDIS, RayCluster("lab", "one", "", ""))
    write_json(folder.make("one").facts_file, StandbyFacts(("192.0.2.1",), load_wanted=True))
    OldParts(folder).translate([(config, None)], HeadNotice(epoch=2, head_ip="192.0.2.1"))
    told = Codec(OldHeadNotice).decode((tmp_path / "outlook").read_bytes())
    assert (told.epoch, told.standby_ips, told.has_pools) == (2, ("192.0.2.1",), True)
