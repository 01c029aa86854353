"""The features that an agent has above its core. Importing this makes their records known."""

from nodeagent.api.routes import Route
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.feature import Feature
from nodeagent.doctor.feature import DoctorFeature
from nodeagent.doctor.routes import DoctorRoutes
from nodeagent.exec.executor import Executor
from nodeagent.expose.feature import ExposeFeature
from nodeagent.notify.feature import NotifyFeature
from nodeagent.notify.routes import NotifyRoutes
from nodeagent.pools.feature import PoolsFeature
from nodeagent.pools.result_routes import MoveRoutes
from nodeagent.pools.results import ResultMover
from nodeagent.pools.routes import PoolRoutes
from nodeagent.ray.feature import RayFeature
from nodeagent.ray.routes import RayRoutes
from nodeagent.ray.scaling import Scaling
from nodeagent.settings import Settings
from nodeagent.usage.feature import UsageFeature
from nodeagent.usage.routes import UsageRoutes


def features(settings: Settings) -> list[Feature]:
    return [
        PoolsFeature(settings, workload=Scaling),
        ResultMover(),
        RayFeature(settings),
        DoctorFeature(settings),
        ExposeFeature(settings),
        NotifyFeature(settings),
        UsageFeature(),
    ]


def routes(enrolment: Enrolment, executor: Executor) -> list[Route]:
    return [
        *PoolRoutes(enrolment).routes(),
        *MoveRoutes(enrolment).routes(),
        *RayRoutes(enrolment).routes(),
        *DoctorRoutes(enrolment, executor).routes(),
        *NotifyRoutes(enrolment).routes(),
        *UsageRoutes(enrolment).routes(),
    ]
