"""Several live versions, with labels, as the config changes under load."""

import itertools
import signal

import pytest

import savedmodel
from tests.savedmodel.service.drop_in.harness import (
    Client,
    ConfiguredServer,
    entry,
    fails,
    grpc_address,
    steady_load,
    write_config,
)
from tests.savedmodel.service.harness import PATIENCE, Line, flip_bit, publish, until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    write_config(root)
    with ConfiguredServer(root) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(grpc_address(server)) as connected:
        yield connected


def live(server, name):
    return {number for number, (state, _) in server.states(name).items() if state == "AVAILABLE"}


def turns(seen):
    return [number for number, _ in itertools.groupby(seen)]


@pytest.mark.parametrize("by", ["file", pytest.param("grpc", marks=pytest.mark.heavy)])
def test_a_canary_is_promoted_and_rolled_back_with_no_failed_request(server, client, name, by):
    for number in (1, 2, 3):
        publish(server.root, name, number, Line(number))

    def change(versions, **labels):
        if by == "grpc":
            client.reload(entry(server.root, name, versions, **labels))
        else:
            write_config(server.root, entry(server.root, name, versions, **labels))
            until(lambda: live(server, name) == set(versions))
            for label, number in labels.items():
                path = f"/v1/models/{name}/labels/{label}"
                until(lambda path=path, number=number: f'"{number}"'.encode() in server.request(path).data)
        assert live(server, name) == set(versions)
        assert {label: client.answer(name, label) for label in labels} == labels

    change([1])
    change([1], stable=1)
    with (
        savedmodel.connect(server.socket, timeout=PATIENCE) as follower,
        steady_load(
            lambda: client.answer(name),
            lambda: client.answer(name, "stable"),
            lambda: server.answer(f"{name}/labels/stable"),
        ) as (default, *stable),
    ):
        defaults = iter(follower.watch(name))
        change([1, 2], stable=1)
        change([1, 2], stable=1, canary=2)
        assert (client.answer(name, 1), server.answer(f"{name}/versions/2")) == (1, 2)
        change([1], stable=1)
        assert [next(defaults), next(defaults)] == [2, 1]
        change([1, 3], stable=1)
        change([3], stable=3)
    assert set(default) <= {1, 2, 3} and default[-1] == 3
    assert list(map(turns, stable)) == [[1, 3], [1, 3]]
    until(lambda: server.regions(name) == {3})


def test_going_back_to_an_earlier_config_is_one_edit(server, client, name):
    for number in (1, 2):
        publish(server.root, name, number, Line(number))
    client.reload(entry(server.root, name, [2], stable=2))
    with steady_load(lambda: client.answer(name, "stable")) as [seen]:
        write_config(server.root, entry(server.root, name, [1], stable=1))
        until(lambda: live(server, name) == {1})
    assert turns(seen) == [2, 1]


def test_latest_and_all_follow_the_directory_and_a_label_keeps_its_version(server, client, name):
    for number in (1, 2, 3):
        publish(server.root, name, number, Line(number))
    two = "latest { num_versions: 2 }"
    client.reload(entry(server.root, name, two))
    assert live(server, name) == {2, 3}
    client.reload(entry(server.root, name, two, stable=2))
    server.serve(name, 4, Line(4))
    assert (live(server, name), client.answer(name, "stable")) == ({2, 3, 4}, 2)
    client.reload(entry(server.root, name, two))
    assert live(server, name) == {3, 4}
    client.reload(entry(server.root, name, "all {}"))
    assert live(server, name) == {1, 2, 3, 4}
    client.reload(entry(server.root, name, [1], canary=4))
    assert (live(server, name), client.answer(name), client.answer(name, "canary")) == ({1, 4}, 1, 4)
    client.reload()
    until(lambda: not server.states(name) and not server.regions(name))


def test_a_bad_config_changes_nothing(server, client, name):
    publish(server.root, name, 1, Line(1))
    client.reload(entry(server.root, name))
    good = entry(server.root, name, stable=1)
    client.reload(good)
    with fails("FAILED_PRECONDITION", "not currently available"):
        client.reload(entry(server.root, name, [2], stable=2))
    with fails("INVALID_ARGUMENT", "twice"):
        client.reload(good, good)
    for text, cause in (("model_config_list { oops", "oops"), ("", "no model_config_list")):
        (server.root / "models.config").write_text(text)
        until(lambda cause=cause: cause in str(server.logged("bad-config")[-1:]))
    assert client.answer(name, "stable") == 1
    with fails("INVALID_ARGUMENT", "It has: 'stable'"):
        client.answer(name, "canary")


def test_a_reload_tells_of_a_new_model_that_fails(server, client, name):
    flip_bit(publish(server.root, name, 1, Line(1)) / "variables/variables.data-00000-of-00001", 0)
    with fails("UNKNOWN", "checksum"):
        client.reload(entry(server.root, name))
    with fails("UNKNOWN", "has no versions"):
        client.reload(entry(server.root, "absent"))


def test_a_model_moves_to_another_directory_with_no_gap(server, client, name):
    publish(server.root, name, 1, Line(1))
    publish(server.root / "new", name, 1, Line(5))
    client.reload(entry(server.root, name))
    with steady_load(lambda: server.answer(name)) as [seen]:
        client.reload(entry(server.root / "new", name))
    assert turns(seen) == [1, 5]


@pytest.mark.heavy
def test_with_polling_off_only_a_reload_looks(tmp_path):
    publish(tmp_path, "m", 1, Line(1))
    write_config(tmp_path, entry(tmp_path, "m", stable=1))
    with ConfiguredServer(tmp_path, "--allow-unavailable-labels", poll=0) as server:
        server.wait_for("m", 1)
        publish(tmp_path, "m", 2, Line(2))
        with savedmodel.connect(server.socket) as client, pytest.raises(savedmodel.ModelNotFoundError):
            client.tensors("m", 2)  # which would scan, if polling were on
        write_config(tmp_path, entry(tmp_path, "m", stable=1, canary=2))
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("m", 2)
        assert [server.answer(f"m/labels/{label}") for label in ("stable", "canary")] == [1, 2]
