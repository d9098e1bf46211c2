from tests.engines.helpers import BAD_ENDS, copy_example, run, script


def test_dask_uses_the_cluster_and_not_this_host_s_cores(pq):
    pq.start()
    pq.worker("--cpus", 6, "--gpus", 1)
    copy_example(pq, "dask")
    assert run(pq, "python", "collections_on_pq.py")[0] == "mean 0.50\nsquares 332833500\n"
    program = """
        import dask, dask.array, dask.bag, numpy, os, pilot, time
        from pathlib import Path

        @dask.delayed
        def meet(number):
            Path(f"began.{number}").touch()
            while len(list(Path().glob("began.*"))) < 6:
                time.sleep(0.05)
            return os.getpid()

        dask.config.set(num_workers=1)
        with pilot.Client().executor() as pool:
            assert len(set(dask.compute(*map(meet, range(6)), scheduler=pool))) == 6
            table = numpy.arange(10_000).reshape(100, 100)
            chunked = dask.array.from_array(table, chunks=50)
            assert ((chunked @ chunked.T).compute(scheduler=pool) == table @ table.T).all()
            parts = dask.bag.from_sequence(["PQ_CPUS", "CUDA_VISIBLE_DEVICES"]).map(os.getenv)
            assert parts.compute(scheduler=pool.options(cpus=2, gpus=1)) == ["2", "0"]
            counts = dask.bag.range(100, npartitions=4).foldby(lambda n: n % 2, max)
            assert dict(counts.compute(scheduler=pool)) == {0: 98, 1: 99}
    """
    script(pq, program)


def test_however_a_task_ends_compute_raises_an_error(pq):
    pq.start()
    pq.worker("--cpus", 1)
    program = """
        import dask, pytest
        with pilot.Client().executor() as pool, dask.config.set(scheduler=pool):
            for function, words in BAD_ENDS:
                with pytest.raises(Exception) as caught:
                    dask.delayed(function)().compute()
                assert words.lower() in repr(caught.value).lower(), (words, caught.value)
            assert dask.delayed(abs)(-1).compute() == 1
    """
    script(pq, BAD_ENDS, program)


def test_a_shuffle_on_disk_is_right_or_fails(pq):
    pq.start()
    pq.worker("--cpus", 2)
    program = """
        import dask, dask.bag, pilot, pytest, tempfile
        from pathlib import Path

        def sizes(grouper):
            folder = tempfile.mkdtemp(dir=".")  # its own, as a failed run's tasks may still run
            with dask.config.set(temporary_directory=folder):
                groups = dask.bag.range(40, npartitions=4).groupby(lambda n: grouper(n, folder))
                return dict(groups.starmap(size).compute())

        def size(key, rows):
            return key, len(rows)

        def elsewhere(number, folder):  # to a task on another node, the folder is a new one
            for path in Path(folder).glob("*/.pq-shuffle"):
                path.unlink(missing_ok=True)
            return number % 2

        with pilot.Client().executor() as pool:
            dask.config.set(scheduler=pool)
            assert sizes(lambda n, _: n % 2) == {0: 20, 1: 20}
            with pytest.raises(RuntimeError, match="dataframe.shuffle.method"):
                sizes(elsewhere)
            with dask.config.set(scheduler=None, pool=pool):  # Dask then pickles tasks by itself
                assert sizes(lambda n, _: n % 2) == {0: 20, 1: 20}
                with pytest.raises(RuntimeError, match="dataframe.shuffle.method"):
                    sizes(elsewhere)
            dask.config.set({"dataframe.shuffle.method": "tasks"})
            assert sizes(elsewhere) == {0: 20, 1: 20}
    """
    script(pq, program)
