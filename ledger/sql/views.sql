-- Views over runs and measurements. decisions.sql has the views over verdicts, revocations and releases.
-- `from_json` parses a receipt once for all its columns, and returns NULL for a field that is absent or of another type.

CREATE VIEW receipts AS SELECT * EXCLUDE (brief) FROM indexed;

CREATE VIEW runs AS
SELECT
    run_start.id,
    unnest(from_json(run_start.inputs, '{"command": "VARCHAR", "model": "VARCHAR", "sweep": "VARCHAR"}')),
    run_start.created_at AS started_at,
    run_end.created_at AS finished_at,
    coalesce(run_end.brief ->> 'status', 'running') AS status,
    unnest(from_json(run_end.brief, '{"verdict": "VARCHAR", "checkpoint": "VARCHAR", "error": "VARCHAR"}')),
    run_start.inputs AS request
FROM (FROM indexed WHERE kind = 'run') AS run_start
LEFT JOIN (FROM indexed WHERE kind = 'run_end') AS run_end ON run_end.run = run_start.id;

-- The `parents` of a `run_end` receipt list the stages that the run reused, as well as those that it executed.
CREATE VIEW stages AS
WITH run_stages AS (
    SELECT run, unnest(parents) AS receipt FROM indexed WHERE kind = 'run_end'
    UNION
    SELECT run, id FROM indexed WHERE key IS NOT NULL
)
SELECT
    run_stages.run, stage.kind, stage.id AS receipt, stage.run <> run_stages.run AS reused, stage.seconds,
    stage.created_at
FROM run_stages JOIN indexed AS stage ON stage.id = run_stages.receipt;

CREATE VIEW builds AS
FROM (
    SELECT inputs ->> 'checkpoint' AS checkpoint, inputs ->> 'revision' AS revision, unnest(from_json(brief, '{
        "model": "VARCHAR", "rung": "VARCHAR", "bits_per_weight": "DOUBLE", "encoded_bytes": "BIGINT",
        "file_bytes": "BIGINT", "recipe": "VARCHAR", "effort": "VARCHAR", "seed": "BIGINT", "structure": "VARCHAR",
        "source": "VARCHAR", "encoder": "VARCHAR"
    }')), id AS receipt, run, created_at
    FROM indexed WHERE kind = 'verify'
) QUALIFY row_number() OVER (PARTITION BY checkpoint ORDER BY model IS NULL, created_at DESC) = 1;

CREATE VIEW encodes AS
SELECT DISTINCT ON (checkpoint)
    export_stage.brief ->> 'checkpoint' AS checkpoint,
    try_cast(encode_stage.brief ->> 'predicted_kl' AS DOUBLE) AS predicted_kl,
    encode_stage.seconds,
    encode_stage.id AS receipt
FROM (FROM indexed WHERE kind = 'export') AS export_stage
JOIN (FROM indexed WHERE kind = 'encode') AS encode_stage ON encode_stage.id = export_stage.parents[1]
ORDER BY checkpoint, encode_stage.created_at DESC;

CREATE VIEW units AS
SELECT
    checkpoint,
    unit,
    try_cast(regexp_extract(unit, '\.(\d+)\.', 1) AS INTEGER) AS layer,
    split_part(unit, '.', -1) AS projection,
    rung,
    try_cast(split_part(rung, '@', 2) AS DOUBLE) AS rate,
    indexed_units.predicted_kl,
    relative_error,
    weighted_error,
    predicted_weighted_error,
    attempts,
    receipt
FROM indexed_units JOIN encodes USING (receipt);

CREATE MACRO parse_serving_inputs(inputs) AS from_json(inputs, '{
    "checkpoint": "VARCHAR", "rounding": "VARCHAR", "teacher": "VARCHAR", "text": "VARCHAR", "runtime": "JSON",
    "architecture": "VARCHAR", "mode": "VARCHAR", "execution": "VARCHAR", "ranks": "INTEGER"
}');

CREATE VIEW evaluations AS
SELECT id AS receipt, run, created_at, unnest(parse_serving_inputs(inputs)), unnest(from_json(brief, '{
    "tokens": "BIGINT", "kl_mean": "DOUBLE", "kl_low": "DOUBLE", "kl_high": "DOUBLE", "kl_median": "DOUBLE",
    "kl_p99": "DOUBLE", "kl_max": "DOUBLE", "perplexity_ratio": "DOUBLE", "top_agreement": "DOUBLE", "decode": "JSON"
}'))
FROM indexed WHERE kind = 'evaluate';

CREATE VIEW sequences AS
SELECT
    receipt, generate_subscripts(kl_sums, 1) AS sequence, unnest(token_counts) AS tokens,
    unnest(kl_sums) / unnest(token_counts) AS kl_mean
FROM (
    SELECT
        id AS receipt,
        from_json(result -> 'sequence_kl', '["DOUBLE"]') AS kl_sums,
        from_json(result -> 'sequence_tokens', '["INTEGER"]') AS token_counts
    FROM indexed WHERE kind = 'evaluate'
);

CREATE VIEW domains AS
SELECT id AS receipt, inputs ->> 'checkpoint' AS checkpoint, unnest(from_json(brief -> 'domains', '[{
    "domain": "VARCHAR", "tokens": "BIGINT", "kl_mean": "DOUBLE", "kl_low": "DOUBLE", "kl_high": "DOUBLE"
}]'), recursive := true)
FROM indexed WHERE kind = 'evaluate';

CREATE VIEW bounds AS
SELECT
    id AS receipt, run, created_at,
    unnest(from_json(inputs, '{"checkpoint": "VARCHAR", "teacher": "VARCHAR", "text": "VARCHAR", "endpoint": "VARCHAR"}')),
    unnest(from_json(brief, '{
        "tokens": "BIGINT", "kl_lower": "DOUBLE", "kl_upper": "DOUBLE", "top_k": "INTEGER", "floor": "DOUBLE"
    }'))
FROM indexed WHERE kind = 'bound';

CREATE VIEW frontier AS
SELECT
    model, checkpoint, rung, bits_per_weight, file_bytes, kl_mean, kl_low, kl_high,
    kl_mean <= min(kl_mean) OVER (PARTITION BY teacher, text ORDER BY file_bytes) AS optimal,
    teacher, text, latest.receipt
FROM (
    FROM evaluations QUALIFY row_number() OVER (PARTITION BY checkpoint, teacher, text ORDER BY created_at DESC) = 1
) AS latest
JOIN builds USING (checkpoint);

-- Checkpoints in other formats than Tessera's. They are not in `builds`, so no view of decisions lists them.
CREATE VIEW external_checkpoints AS
FROM (
    SELECT
        inputs ->> 'checkpoint' AS checkpoint,
        unnest(from_json(brief, '{"name": "VARCHAR", "format": "VARCHAR", "file_bytes": "BIGINT"}')),
        id AS receipt, created_at
    FROM indexed WHERE kind = 'external'
) QUALIFY row_number() OVER (PARTITION BY checkpoint ORDER BY created_at DESC) = 1;

CREATE VIEW baselines AS
SELECT
    brief ->> 'model' AS model, checkpoint, name, format, file_bytes, kl_mean, kl_low, kl_high, tokens, teacher, text,
    runtime ->> 'engine' AS engine, evaluations.receipt, evaluations.run, evaluations.created_at
FROM evaluations
JOIN external_checkpoints USING (checkpoint)
JOIN indexed ON indexed.id = evaluations.receipt
QUALIFY row_number() OVER (PARTITION BY checkpoint, teacher, text ORDER BY evaluations.created_at DESC) = 1;

CREATE VIEW task_scores AS
SELECT
    id AS receipt, run, created_at, brief ->> 'model' AS model, inputs ->> 'checkpoint' AS checkpoint,
    inputs ->> 'teacher' AS teacher, inputs -> 'runtime' ->> 'engine' AS engine, unnest(from_json(result -> 'scores', '[{
        "task": "VARCHAR", "selected_by": "VARCHAR", "is_subtask": "BOOLEAN", "metric": "VARCHAR", "filter": "VARCHAR",
        "higher_is_better": "BOOLEAN", "documents": "BIGINT", "source_score": "DOUBLE", "score": "DOUBLE",
        "difference": "DOUBLE", "difference_low": "DOUBLE", "difference_high": "DOUBLE", "flip_rate": "DOUBLE",
        "flip_rate_low": "DOUBLE", "flip_rate_high": "DOUBLE"
    }]'), recursive := true)
FROM indexed WHERE kind = 'tasks';

CREATE VIEW task_generations AS
SELECT
    id AS receipt, run, created_at, brief ->> 'model' AS model, inputs ->> 'checkpoint' AS checkpoint,
    inputs ->> 'teacher' AS teacher, inputs -> 'runtime' ->> 'engine' AS engine, unnest(from_json(result -> 'generations', '[{
        "task": "VARCHAR", "selected_by": "VARCHAR", "is_subtask": "BOOLEAN", "generations": "BIGINT",
        "source_mean_length": "DOUBLE", "mean_length": "DOUBLE", "length_ratio": "DOUBLE", "length_ratio_low": "DOUBLE",
        "length_ratio_high": "DOUBLE", "source_unstopped_rate": "DOUBLE", "unstopped_rate": "DOUBLE",
        "unstopped_rate_low": "DOUBLE", "unstopped_rate_high": "DOUBLE"
    }]'), recursive := true)
FROM indexed WHERE kind = 'tasks';

-- The probes of each search for --target-kl. `verdict` and `reason` are those of the selected probe's confirmation.
CREATE VIEW probes AS
SELECT
    id AS receipt, run, created_at, try_cast(inputs ->> 'target_kl' AS DOUBLE) AS target_kl,
    unnest(from_json(brief -> 'confirmation', '{"verdict": "VARCHAR", "reason": "VARCHAR"}')),
    generate_subscripts(entries, 1) AS probe,
    unnest(entries).checkpoint = (inputs ->> 'checkpoint') AS selected,
    unnest(entries, recursive := true)
FROM (
    SELECT *, from_json(brief -> 'probes', '[{
        "checkpoint": "VARCHAR", "encoded_bytes": "BIGINT", "file_bytes": "BIGINT", "bits_per_weight": "DOUBLE",
        "kl_mean": "DOUBLE", "kl_bound": "DOUBLE"
    }]') AS entries
    FROM indexed WHERE kind = 'target_verdict'
);

CREATE VIEW benchmarks AS
SELECT
    bench.*, coalesce(model, name) AS model, rung, format, bits_per_weight,
    coalesce(builds.file_bytes, external_checkpoints.file_bytes) AS file_bytes
FROM (
    SELECT id AS receipt, run, created_at, unnest(from_json(inputs, '{
        "checkpoint": "VARCHAR", "runtime": "JSON", "architecture": "VARCHAR", "mode": "VARCHAR", "execution": "VARCHAR",
        "ranks": "INTEGER", "prompt_tokens": "INTEGER", "output_tokens": "INTEGER"
    }')), unnest(from_json(brief, '{"device": "VARCHAR", "weight_bytes": "BIGINT"}')), unnest(from_json(brief -> 'measurements', '[{
        "concurrency": "INTEGER", "requests": "INTEGER", "tokens_per_second": "DOUBLE", "ttft_median_ms": "DOUBLE",
        "ttft_p99_ms": "DOUBLE", "tpot_median_ms": "DOUBLE", "kv_cache_bytes": "BIGINT", "memory_bytes": "BIGINT"
    }]'), recursive := true)
    FROM indexed WHERE kind = 'bench'
) AS bench
LEFT JOIN builds USING (checkpoint)
LEFT JOIN external_checkpoints USING (checkpoint);

CREATE VIEW test_runs AS
SELECT
    id AS receipt, created_at,
    unnest(from_json(inputs, '{"commit": "VARCHAR", "device": "VARCHAR"}')),
    unnest(from_json(brief, '{"passed": "INTEGER", "failed": "INTEGER", "skipped": "INTEGER"}'))
FROM indexed WHERE kind = 'tests';

CREATE VIEW test_coverage AS
SELECT
    "commit",
    test,
    coalesce(list(DISTINCT device ORDER BY device) FILTER (outcome = 'passed'), []) AS passed_on,
    coalesce(list(DISTINCT device ORDER BY device) FILTER (outcome = 'failed'), []) AS failed_on,
    coalesce(list(DISTINCT device ORDER BY device) FILTER (outcome = 'skipped'), []) AS skipped_on,
    max(reason) AS skip_reason
FROM (
    SELECT inputs ->> 'commit' AS "commit", inputs ->> 'device' AS device, unnest(
        from_json(result -> 'tests', '[{"test": "VARCHAR", "outcome": "VARCHAR", "reason": "VARCHAR"}]'), recursive := true
    )
    FROM indexed WHERE kind = 'tests'
)
GROUP BY ALL;
