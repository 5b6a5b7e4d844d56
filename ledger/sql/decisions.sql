-- Views over decisions. `standings` is the only definition of attestation: the commands and the contract query it.
-- A decision lists in `supersedes` the decisions that it replaces, so neither clocks nor the order of imports matter.
-- A head is a decision that none supersedes. Version 1 receipts have no `supersedes`, and are ordered among themselves
-- by `created_at`.

-- The heads among revocations and undos. A subject is a checkpoint's digest, a rung or the id of a verdict.
CREATE VIEW revocation_heads AS
FROM (
    FROM (
        SELECT unnest(from_json(inputs, '{"subject": "VARCHAR", "who": "VARCHAR", "why": "VARCHAR", "undo": "BOOLEAN"}')),
            created_at, id AS receipt, version
        FROM indexed WHERE kind = 'revoke'
    ) QUALIFY version > 1 OR created_at = max(created_at) OVER (PARTITION BY subject, version)
) WHERE receipt NOT IN (SELECT unnest(supersedes) FROM indexed WHERE kind = 'revoke');

CREATE VIEW revocations AS
SELECT * EXCLUDE (undo, version) FROM revocation_heads WHERE undo IS NOT TRUE
QUALIFY row_number() OVER (PARTITION BY subject ORDER BY created_at DESC, receipt) = 1;

-- Revoking a checkpoint revokes every checkpoint with the same tensors, even if its other files differ. `cause` is the
-- subject of the revocation. Version 1 recorded no `weights_digest`, so the digests of the `encode` stage's shards are
-- compared too.
CREATE VIEW revoked_subjects AS
WITH digests AS (
    SELECT coalesce(inputs ->> 'checkpoint', inputs ->> 'subject') AS subject, brief ->> 'weights_digest' AS digest
    FROM indexed WHERE kind IN ('verify', 'revoke', 'repack')
    UNION
    SELECT checkpoint, nullif(regexp_extract_all(files, '\.safetensors":"(\w+)', 1), [])::VARCHAR
    FROM encodes JOIN indexed ON id = receipt WHERE kind = 'encode'
)
SELECT subject, subject AS cause FROM revocations
UNION
SELECT subject, cause
FROM digests JOIN (SELECT digest, min(subject) AS cause FROM digests SEMI JOIN revocations USING (subject) GROUP BY digest)
USING (digest);

CREATE MACRO has_revoked_subject(subjects) AS
coalesce(list_has_any((SELECT list(subject) FROM revoked_subjects), subjects), false);

-- `policy_settings` identifies a policy. It omits the name and unset limits, so a new kind of limit does not change it.
CREATE VIEW verdicts AS
SELECT
    *,
    json_merge_patch('{}', json_merge_patch(policy, '{"name": null}')) AS policy_settings,
    has_revoked_subject([receipt, checkpoint, rung] || coalesce(sliced_from, [])) AS revoked
FROM (
    SELECT id AS receipt, run, created_at, unnest(from_json(brief, '{
        "model": "VARCHAR", "verdict": "VARCHAR", "reason": "VARCHAR", "kl_mean": "DOUBLE", "ratio": "DOUBLE",
        "ratio_low": "DOUBLE", "ratio_high": "DOUBLE", "predicted_ratio": "DOUBLE", "more_tokens": "BIGINT",
        "attempts": "INTEGER"
    }')), unnest(from_json(inputs, '{
        "checkpoint": "VARCHAR", "rung": "VARCHAR", "rival": "VARCHAR", "text": "VARCHAR", "look": "INTEGER",
        "evaluations": ["VARCHAR"], "encoder_code": "VARCHAR", "policy": "JSON", "scope": "JSON",
        "sliced_from": ["VARCHAR"]
    }')), supersedes, version
    FROM indexed WHERE kind IN ('verdict', 'rung_verdict')
);

-- Verdicts on plans. 'the control' is the value of `rival` that their receipts store.
CREATE VIEW gates AS
SELECT
    verdicts.receipt, verdicts.run, verdicts.created_at, verdicts.model, verdict, reason, verdicts.checkpoint,
    bits_per_weight, verdicts.kl_mean, control.checkpoint AS control, control.kl_mean AS control_kl_mean, ratio,
    ratio_low, ratio_high, predicted_ratio, tokens, more_tokens, look, attempts, revoked, policy ->> 'name' AS policy
FROM verdicts
LEFT JOIN evaluations AS control ON control.receipt = verdicts.evaluations[2]
LEFT JOIN builds ON builds.checkpoint = verdicts.checkpoint
WHERE rival = 'the control';

-- A readable name for each checkpoint. Equal names within a model get a number, in the order of their first receipts.
CREATE VIEW checkpoint_names AS
WITH plan_files AS (
    SELECT checkpoint, parse_filename(arg_min(request ->> 'plan', started_at)) AS filename FROM runs GROUP BY checkpoint
), first_receipts AS (
    SELECT inputs ->> 'checkpoint' AS checkpoint, min(created_at) AS first_created_at
    FROM indexed WHERE kind = 'verify' GROUP BY ALL
), described AS (
    SELECT checkpoint, model, first_created_at, coalesce(rung, filename, printf(
        '%s at %.2f bits', if(checkpoint IN (SELECT control FROM gates), 'control', 'plan'), bits_per_weight
    )) AS description
    FROM builds JOIN first_receipts USING (checkpoint) LEFT JOIN plan_files USING (checkpoint)
)
SELECT checkpoint, model, description || if(occurrence > 1, ' (' || occurrence || ')', '') AS name
FROM (
    SELECT *, row_number() OVER (PARTITION BY model, description ORDER BY first_created_at, checkpoint) AS occurrence
    FROM described
);

-- Verdicts that no unrevoked verdict supersedes: one row for the checkpoint as subject, and one for the rung, if any.
-- In version 1 a later pass or fail supersedes a pass, and a later pass on the same text supersedes a fail.
CREATE VIEW verdict_heads AS
WITH by_subject AS (FROM (SELECT unnest([checkpoint, rung]) AS subject, * FROM verdicts) WHERE subject IS NOT NULL)
FROM (
    FROM by_subject
    QUALIFY version > 1 OR created_at >= coalesce(if(
        verdict = 'pass',
        max(created_at) FILTER (version = 1 AND NOT revoked AND verdict IN ('pass', 'fail'))
            OVER (PARTITION BY subject, scope, policy_settings),
        max(created_at) FILTER (version = 1 AND NOT revoked AND verdict = 'pass')
            OVER (PARTITION BY subject, scope, policy_settings, text)
    ), created_at)
)
ANTI JOIN (SELECT subject, unnest(supersedes) AS receipt FROM by_subject WHERE NOT revoked) USING (subject, receipt);

-- For each subject, scope and policy, the most conservative head: a fail, then a revoked pass, then a pass.
-- `passes` lists the unrevoked passes among the heads.
CREATE VIEW standings AS
SELECT
    subject,
    CASE WHEN revoked THEN 'revoked' WHEN verdict = 'pass' THEN 'attested' WHEN verdict = 'fail' THEN 'failed'
        ELSE 'unmeasured' END AS status,
    'exact KL' AS grade, verdict, reason, checkpoint, rung, sliced_from, model, kl_mean, policy ->> 'name' AS policy,
    policy_settings, scope, encoder_code, receipt, run, created_at,
    list_sort(list(receipt) FILTER (verdict = 'pass' AND NOT revoked) OVER (PARTITION BY subject, scope, policy_settings))
        AS passes
FROM verdict_heads
QUALIFY row_number() OVER (
    PARTITION BY subject, scope, policy_settings
    ORDER BY
        verdict = 'fail' AND NOT revoked DESC, verdict = 'pass' AND revoked DESC, verdict = 'pass' DESC,
        verdict = 'fail' DESC, created_at DESC, receipt
) = 1;

-- Decisions that disagree, where neither supersedes the other. `receipt` takes precedence over `overruled`.
CREATE VIEW conflicts AS
SELECT subject, status, policy, receipt, unnest(passes) AS overruled FROM standings WHERE status <> 'attested'
UNION ALL
SELECT subject, 'revoked', NULL, revocations.receipt, undos.receipt
FROM revocations JOIN (FROM revocation_heads WHERE undo) AS undos USING (subject);

-- Evidence other than verdicts. A stronger grade has a higher `weight`.
CREATE VIEW measurements AS
WITH graded AS (
    SELECT receipt, run, created_at, checkpoint, teacher, runtime, architecture, mode, execution, ranks, kl_mean,
        'exact KL' AS grade, 3 AS weight
    FROM evaluations
    UNION ALL BY NAME
    SELECT receipt, run, created_at, checkpoint, teacher, json_object('engine', 'endpoint') AS runtime,
        'KL bound' AS grade, 2 AS weight
    FROM bounds
    UNION ALL BY NAME
    SELECT census.id AS receipt, census.run, census.created_at, unnest(parse_serving_inputs(serve.inputs)),
        'route only' AS grade, 1 AS weight
    FROM (FROM indexed WHERE kind = 'census' AND json_array_length(brief, 'faults') = 0) AS census
    JOIN (FROM indexed WHERE kind = 'serve') AS serve ON serve.id = (census.inputs ->> 'served')
)
SELECT
    checkpoint, rung, model, grade, kl_mean, weight, graded.receipt, graded.run, graded.created_at,
    json_object(
        'architecture', architecture, 'encoder', encoder, 'execution', execution, 'mode', mode, 'model', source,
        'ranks', ranks, 'runtime', runtime, 'structure', structure
    ) AS scope
FROM graded JOIN builds USING (checkpoint) WHERE coalesce(teacher, source) = source;

CREATE VIEW evidence AS
SELECT
    checkpoint, rung, model, scope, 'exact KL' AS grade, verdict, kl_mean, policy ->> 'name' AS policy, encoder_code,
    if(verdict IN ('pass', 'fail'), 5, 4) AS weight, revoked, receipt, run, created_at
FROM verdicts
UNION ALL BY NAME
FROM measurements;

-- The status of a standing for the installed software. `status` is NULL for a scope without a verdict.
CREATE MACRO get_local_status(status, subjects, is_current) AS CASE
    WHEN status = 'revoked' OR has_revoked_subject(subjects) THEN 'revoked'
    WHEN status IN ('attested', 'failed') AND is_current IS NOT TRUE THEN 'stale'
    ELSE coalesce(status, 'unmeasured')
END;

-- index.py creates the view `here`, which lists the identities of the installed encoder and runtimes.
CREATE MACRO is_installed(recorded_identity) AS recorded_identity::VARCHAR IN (FROM here);

CREATE MACRO parse_scope(scope) AS from_json(scope, '{
    "mode": "VARCHAR", "execution": "VARCHAR", "ranks": "INTEGER", "architecture": "VARCHAR", "encoder": "VARCHAR"
}');

-- A checkpoint's bytes are fixed, so its evidence is stale only if the runtime differs. A rung's evidence is also stale
-- if the encoder differs.
CREATE VIEW checkpoints AS
SELECT
    checkpoint, get_local_status(status, [checkpoint, rung], is_installed(scope -> 'runtime')) AS status,
    grade, verdict, rung, model, scope -> 'runtime' ->> 'engine' AS engine, unnest(parse_scope(scope)), kl_mean, policy,
    policy_settings, scope, receipt, run, created_at
FROM (
    FROM (FROM standings WHERE subject = checkpoint UNION ALL BY NAME FROM measurements)
    QUALIFY status IS NOT NULL
        OR row_number() OVER (PARTITION BY checkpoint, scope ORDER BY status IS NULL, weight DESC, created_at DESC) = 1
);

CREATE VIEW rungs AS
SELECT
    rung,
    get_local_status(status, [checkpoint, rung], is_installed(scope -> 'runtime') AND is_installed(encoder_code)) AS status,
    grade, verdict, model, scope -> 'runtime' ->> 'engine' AS engine, unnest(parse_scope(scope)), kl_mean, checkpoint,
    policy, policy_settings, scope, receipt, run, created_at
FROM (
    FROM (
        FROM standings WHERE subject = rung
        UNION ALL BY NAME FROM measurements
        UNION ALL BY NAME SELECT checkpoint, rung, model, receipt, run, created_at FROM builds
    )
    WHERE rung IS NOT NULL
    QUALIFY status IS NOT NULL OR (
        row_number() OVER (
            PARTITION BY rung, coalesce(scope::VARCHAR, model) ORDER BY status IS NULL, weight DESC, created_at DESC
        ) = 1
        AND (scope IS NOT NULL OR count(scope) OVER (PARTITION BY rung, model) = 0)
    )
);

-- A release has the policy of its first parent, the verdict. An `import` receipt lists other homes' releases.
CREATE VIEW releases AS
SELECT
    unnest(from_json(inputs, '{
        "alias": "VARCHAR", "action": "VARCHAR", "checkpoint": "VARCHAR", "model": "VARCHAR", "who": "VARCHAR",
        "why": "VARCHAR", "previous": "VARCHAR", "number": "INTEGER", "scope": "JSON"
    }')),
    policy ->> 'name' AS policy,
    policy_settings,
    id IN (SELECT unnest(from_json(inputs -> 'release_ids', '["VARCHAR"]')) FROM indexed WHERE kind = 'import') AS imported,
    decision.created_at,
    id AS receipt
FROM (FROM indexed WHERE kind = 'release') AS decision
LEFT JOIN verdicts ON verdicts.receipt = decision.parents[1];

-- `number` is the sequence number among a home's releases of an alias. Version 1 releases lack it, and count as earlier.
CREATE VIEW aliases AS
FROM releases WHERE NOT imported
QUALIFY row_number() OVER (PARTITION BY alias ORDER BY number DESC NULLS LAST, created_at DESC) = 1;

CREATE VIEW imported_aliases AS
FROM (
    FROM releases WHERE imported QUALIFY number IS NOT NULL OR created_at = max(created_at) OVER (PARTITION BY alias, number)
) WHERE receipt NOT IN (SELECT unnest(supersedes) FROM indexed WHERE kind = 'release');
