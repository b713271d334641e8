"""A store that tests and benchmarks can fill with made-up runs, without a worker."""

from autotune.store import rows, store


class Store(store.Store):
    def add(self, run):
        return self.join(run, store.Start(last_run=2**31, unfinished=()))

    def save(self, run, trial=None):
        def write(connection):
            rows.write_run(connection, run)
            if trial:
                rows.write_trial(connection, run.run, trial)

        self.database.transact(write)
