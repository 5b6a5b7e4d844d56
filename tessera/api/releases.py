"""The commands that decide by the ledger's evidence. Each returns what the command prints with --json."""

from typing import get_args

from tessera.checkpoint.reader import Checkpoint
from tessera.flows.options.base import expand_path
from tessera.flows.options.evidence_commands import (
    AdmitOptions,
    GcOptions,
    Level,
    ReleaseOptions,
    ReportOptions,
    ResolveOptions,
    RevokeOptions,
    RollbackOptions,
)
from tessera.flows.options.release_commands import PublishOptions, PullOptions, ReattestOptions
from tessera.flows.options.signatures import bind_options
from tessera.flows.releases.admission import assess_checkpoint
from tessera.flows.releases.aliases import (
    find_current_release,
    open_attested_release,
    open_release_checkpoint,
    release_checkpoint,
    roll_back_alias,
)
from tessera.flows.releases.garbage_collection import collect_garbage
from tessera.flows.releases.revocation import revoke_subject
from tessera.flows.type_aliases import Report
from tessera.ledger import Ledger


@bind_options(AdmitOptions)
def admit(options: AdmitOptions) -> Report:
    """Report whether a checkpoint is readable, servable or attested. `ok` says whether it reaches `require`."""
    ledger = Ledger(options.home)
    path = expand_path(options.checkpoint)
    current = None if path.exists() else find_current_release(ledger, str(options.checkpoint))
    checkpoint = open_release_checkpoint(ledger, current) if current else Checkpoint(path)
    admission = assess_checkpoint(ledger, checkpoint, options)
    levels = get_args(Level)
    is_sufficient = levels.index(admission.level) >= levels.index(options.require)
    return {
        "ok": is_sufficient,
        "checkpoint": str(checkpoint.directory),
        "digest": checkpoint.digest,
    } | admission.to_dict()


@bind_options(ReleaseOptions)
def release(options: ReleaseOptions) -> Report:
    """Copy an attested checkpoint into the home with a model card, and point an alias at it."""
    return release_checkpoint(options)


@bind_options(ResolveOptions)
def resolve(options: ResolveOptions) -> Report:
    """Return the directory that an alias points at. It is refused if it was modified or is no longer attested."""
    current, checkpoint = open_attested_release(Ledger(options.home), options.alias)
    directory = str(checkpoint.directory)
    return {"alias": options.alias, "checkpoint": directory, "digest": checkpoint.digest, "scope": current.scope}


@bind_options(RollbackOptions)
def rollback(options: RollbackOptions) -> Report:
    """Point an alias at its previous checkpoint. Each further rollback goes one release further back."""
    return roll_back_alias(options)


@bind_options(RevokeOptions)
def revoke(options: RevokeOptions) -> Report:
    """Revoke a rung, a checkpoint's weights or one verdict in every scope, until a call with `undo`."""
    return revoke_subject(options)


@bind_options(PublishOptions)
def publish(options: PublishOptions) -> Report:
    """Write a release, its card and the receipts that attest it to a directory, an fsspec URL or a hub repository."""
    from tessera.flows.releases.publication.publish import publish_release  # imports fsspec

    return publish_release(options)


@bind_options(PullOptions)
def pull(options: PullOptions) -> Report:
    """Verify a publication, import its evidence, and point an alias at its checkpoint.

    Give `public_key`, or else `allow_unsigned`. An interrupted pull resumes, and a refused one changes nothing.
    """
    from tessera.flows.releases.publication.pull import pull_release  # imports fsspec

    return pull_release(options)


@bind_options(ReattestOptions)
def reattest(options: ReattestOptions) -> Report:
    """Repeat an alias's recorded evaluation on this runtime, with its policy and its text, and without encoding."""
    from tessera.flows.pipelines.reattest import run_reattest  # imports torch

    return run_reattest(options)


@bind_options(GcOptions)
def gc(options: GcOptions) -> Report:
    """Remove cached Hessians and shards, and the checkpoints that no alias needs."""
    return collect_garbage(options)


@bind_options(ReportOptions)
def report(options: ReportOptions) -> Report:
    """Write the evidence as one HTML page."""
    from tessera.ledger.reports.report import report as write_report

    return write_report(out=options.out, model=options.model, home=options.home)
