-- Index a batch of receipt files. The transaction fails if a file's digest differs from its name, or if its version is
-- unsupported. `version` is the last key in canonical JSON, so only the end of the file is matched.
BEGIN;

CREATE TEMP TABLE batch AS
SELECT
    parse_filename(filename, true) AS id,
    unnest(from_json(content, '{
        "kind": "VARCHAR", "run": "VARCHAR", "key": "VARCHAR", "created_at": "TIMESTAMP", "seconds": "DOUBLE",
        "inputs": "JSON", "result": "JSON", "parents": ["VARCHAR"], "files": "JSON",
        "supersedes": ["VARCHAR"], "version": "INTEGER"
    }'))
FROM read_text([$PATHS])
WHERE if(
    sha256(content) = parse_filename(filename, true) AND regexp_matches(right(content, 12), '"version":[1-$VERSION]}'),
    true,
    error(filename)
);

INSERT INTO indexed
SELECT *, json_merge_patch(result, '{
    "units": null, "rungs": null, "ranks": null, "routes": null, "held_bytes": null, "expert_tokens": null,
    "sequence_kl": null, "sequence_tokens": null, "texts": null, "tests": null
}')
FROM batch;

INSERT INTO indexed_units
SELECT id, entry.key, unnest(entry.value)
FROM (
    SELECT id, unnest(map_entries(from_json(
        result -> 'units',
        '"MAP(VARCHAR, STRUCT(rung VARCHAR, predicted_kl DOUBLE, relative_error DOUBLE, '
        || 'weighted_error DOUBLE, predicted_weighted_error DOUBLE, attempts INTEGER))"'
    ))) AS entry
    FROM batch WHERE kind = 'encode'
);

DROP TABLE batch;
COMMIT;
