import socket
from contextlib import contextmanager

import pytest
from examples.launching import launch, load

import perdure

telemetry = load("telemetry.py")
Device = telemetry.Device


@contextmanager
def collector(folder, patience):
    options = "--port", "0", "--patience", str(patience)
    with launch("telemetry.py", "python telemetry.py", folder, *options) as server:
        port = int(server.stdout.readline().removeprefix("listening on port "))
        with (
            socket.create_connection(("127.0.0.1", port)) as connection,
            connection.makefile("rw") as device,
        ):

            def send(line):
                print(line, file=device, flush=True)
                return device.readline().strip()

            yield server, send


def test_acknowledged_readings_outlive_a_kill_and_silence_is_reported(tmp_path):
    with collector(tmp_path, patience=3600) as (server, send):
        assert [send(line) for line in ("boiler 60", "pump 3", "boiler 61")] == ["ok"] * 3
        for line in ("", "boiler", "boiler hot", "boiler nan", "\0 1", "\x1b[2J 1", "kjøl 4"):
            assert send(line) == "expected NAME NUMBER"
        with perdure.connect_sync(tmp_path / "telemetry.db") as client:
            client.entity(Device, "pump").ref.terminate()
        assert send("pump 4") == "not recorded: ActorEnded"
    with collector(tmp_path, patience=0.01) as (server, send):
        assert send("boiler 62") == "ok"
        assert server.stdout.readline() == "boiler is silent (readings: 3, mean: 61.0)\n"
        assert send("boiler 61") == "ok"
        assert server.stdout.readline() == "boiler is back\n"


@pytest.mark.anyio
async def test_each_reading_puts_off_its_own_devices_alarm(capsys):
    async with perdure.testing.open(telemetry.app) as rt:
        await rt.entity(Device, "pump").tell(Device.record, 3.0, 60.0)
        for _ in range(5):
            await rt.entity(Device, "boiler").tell(Device.record, 60.0, 60.0)
            await rt.restart()
            await rt.advance(59)
        assert capsys.readouterr().out == "pump is silent (readings: 1, mean: 3.0)\n"
        await rt.advance(3600)
        assert capsys.readouterr().out == "boiler is silent (readings: 5, mean: 60.0)\n"
