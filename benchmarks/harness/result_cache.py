"""An append-only file of results, from which an interrupted benchmark resumes."""

import json


class ResultCache:
    def __init__(self, path, read_only=False):
        lines = path.read_text().splitlines() if path.exists() else []
        self._results = dict(map(json.loads, lines))
        self._path = path
        self._read_only = read_only

    def get(self, options):
        return self._results.get(json.dumps(options, sort_keys=True))

    def get_or_measure(self, options, measure):
        """Return the result for `options`. If it is missing, a read-only cache returns None."""
        key = json.dumps(options, sort_keys=True)
        if key not in self._results and not self._read_only:
            self._results[key] = measure()
            with self._path.open("a") as file:
                print(json.dumps([key, self._results[key]]), file=file)
        return self._results.get(key)
