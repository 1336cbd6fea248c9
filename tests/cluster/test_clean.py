from kdhpc.pipeline.run import Run
from tests.cluster.sandbox import queue, slurm, wait_for, write_site


def test_clean_keeps_what_a_queued_job_of_earlier_settings_needs(tmp_path, tiny_job, kdhpc):
    job, earlier = tiny_job(tmp_path), "data.max_tokens=100"
    kdhpc("prepare", job, earlier)
    corpus = Run.open(job, [earlier]).outputs.corpus
    kdhpc("submit", job, earlier, "--site", write_site(tmp_path, sbatch={"hold": True}))
    kdhpc("teach", job)  # makes these settings the job file's last run
    assert "queued or running" in kdhpc("clean", job, "--yes")
    assert corpus.exists()

    slurm("scancel", "--quiet", *reversed(queue()))
    wait_for(lambda: not queue())
    kdhpc("clean", job, "--yes")
    assert not corpus.exists()
