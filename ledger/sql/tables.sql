-- One row for each receipt. `brief` is `result` without its large fields, so that most views parse little JSON.
CREATE TABLE indexed (
    id VARCHAR, kind VARCHAR, run VARCHAR, key VARCHAR, created_at TIMESTAMP, seconds DOUBLE,
    inputs JSON, result JSON, parents VARCHAR[], files JSON, supersedes VARCHAR[], version INTEGER, brief JSON
);

-- One row for each unit of an `encode` receipt. There are too many to parse from JSON on each query.
CREATE TABLE indexed_units (
    receipt VARCHAR, unit VARCHAR, rung VARCHAR, predicted_kl DOUBLE, relative_error DOUBLE,
    weighted_error DOUBLE, predicted_weighted_error DOUBLE, attempts INTEGER
);
