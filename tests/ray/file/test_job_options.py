"""An ordinary user's run_options have the rights of that user's jobs."""

import shlex

import pytest

from nodeagent.errors import Refusal
from nodeagent.model.launch import Launch, Mount, Ulimit
from nodeagent.ray.file.job_options import checked_launch, env_files, require_job_rights
from tests.ray.file.files import read
from tests.ray.file.test_options import docker

LOGIN = {"HOME": "/home/ann", "KEY": "her own"}


def apply(options, **hard_limits):
    require_job_rights(read(docker(options)).plan, hard_limits)


def on_host(expanded, typed="$MORE", files=()):
    return checked_launch(typed, shlex.split(expanded), files, LOGIN, "gpu1")


def test_each_allowed_flag_becomes_the_option_of_a_job():
    options = (
        "-v /data:/data:ro --volume=cache:/cache -v ./code:/code -e A=1 -eKEY -e UNSET "
        "--mount type=bind,src=/x,dst=/y,readonly --ulimit nofile=65536:65536 --shm-size 2g "
        "--ipc private -w /code --entrypoint '' --cpus 2 -m 1g --init --runtime=nvidia "
        "--gpus all --pid=host --network bridge -p 80:80 -it"
    )
    apply(options)
    assert on_host(options) == Launch(
        mounts=(
            *(Mount("/data", "/data", True), Mount("cache", "/cache")),
            *(Mount("/home/ann/code", "/code"), Mount("/x", "/y", True)),
        ),
        env={"A": "1", "KEY": "her own"},
        ulimits=(Ulimit("nofile", 65536, 65536),),
        shm_size=2 << 30,
        ipc="private",
        workdir="/code",
        entrypoint="",
        cpus=2,
        memory=1 << 30,
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--privileged", "--privileged"),
        ("-itu root", "-u"),
        ("--cap-add=SYS_ADMIN", "--cap-add"),
        ("--device /dev/sda", "--device"),
        ("--group-add docker", "--group-add"),
        ("--security-opt seccomp=unconfined", "--security-opt"),
        ("--volumes-from other", "--volumes-from"),
        ("--label nodeagent.ray=other", "--label"),
        ("--cidfile /etc/nologin", "--cidfile"),
        ("--runtime=runsc", "--runtime"),
        ("--a-flag-of-next-year 1", "--a-flag-of-next-year"),
        ("--ipc=host", "--ipc host"),
        ("--ipc container:other", "--ipc container:other"),
        ("-v //:/host", "--volume /"),
        ("--mount source=/run/docker.sock,target=/s", "--volume /run/docker.sock"),
        ("--mount type=volume,source=a,target=/a,volume-opt=device=/", "volume-opt"),
        ("--mount source=/a,target=/b:ro", "colon"),
        ("-v /data:/data:rshared", "rshared"),
        ("-v /data:/data:Z", "ro or rw"),
        ("-e NVIDIA_IMEX_CHANNELS=0", "NVIDIA_IMEX_CHANNELS"),
        ("--ulimit rtprio=99", "--ulimit rtprio"),
    ],
)
def test_the_rest_is_refused_by_name_at_apply_and_again_on_the_host(options, named):
    for check in (apply, on_host):
        with pytest.raises(Refusal, match=named):
            check(options)


def test_each_role_is_checked():
    plan = read(docker("--init") + "  worker_run_options: [--privileged]").plan
    with pytest.raises(Refusal, match="--privileged"):
        require_job_rights(plan, {})


def test_apply_leaves_to_the_host_what_its_shell_may_change():
    apply("-v ~/data:/data -v $(pwd):/app --shm-size=$SIZE $MORE")
    with pytest.raises(Refusal, match="--device"):
        apply("--device $DISK")


def test_a_word_that_docker_would_take_for_the_image_is_refused():
    with pytest.raises(Refusal, match="no option's value"):
        on_host("--init other/image")


def test_only_a_ulimit_that_apply_has_seen_may_go_up_to_the_users_own():
    typed = "--ulimit nproc=5000"
    apply(typed, nproc=5000)
    with pytest.raises(Refusal, match="above 4999"):
        apply(typed, nproc=4999)
    assert on_host(typed, typed).ulimits == (Ulimit("nproc", 5000, 5000),)
    for more in ("--ulimit nproc=5001", "--ulimit rtprio=1"):
        with pytest.raises(Refusal, match="--ulimit"):
            on_host(f"{typed} {more}", f"{typed} $MORE")


def test_env_files_are_read_as_docker_reads_them_and_never_quoted():
    options = "-e B=flag --env-file .env"
    assert env_files(shlex.split(options), "/home/ann") == ["/home/ann/.env"]
    text = '# a comment\n\n  A="two words"\r\nB=file\nKEY\n'
    assert on_host(options, files=[text]).env == {"A": '"two words"', "B": "flag", "KEY": "her own"}
    with pytest.raises(Refusal, match="NVIDIA_NVSWITCH"):
        on_host(options, files=["NVIDIA_NVSWITCH=enabled"])
    with pytest.raises(Refusal, match="--env-file") as caught:
        on_host(options, files=["hunter2 is the password=1"])
    assert "hunter2" not in caught.value.message
