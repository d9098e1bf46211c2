from tests.engines.helpers import run


def test_the_engines_meet_an_installed_pq_that_imports_none_of_them(pq):
    code = """if True:
        import sys, sysconfig, pilot, pilot.integrations
        assert pilot.__file__.startswith(sysconfig.get_path("purelib")), pilot.__file__
        [getattr(pilot, name) for name in pilot.__all__]
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    loaded = run(pq, "python", "-c", code)[0].split()
    engines = "aiida", "dask", "hydra", "joblib", "parsl", "snake"
    assert not [name for name in loaded if name.startswith(engines)]


def test_engines_that_do_not_use_pq_do_not_load_its_client(pq):
    code = """if True:
        import sys, hydra_plugins.pq_launcher, snakemake_executor_plugin_pq
        print(*sys.modules)
    """
    assert not {"pilot.client", "zmq"} & set(run(pq, "python", "-c", code)[0].split())
