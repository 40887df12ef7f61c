import bngraph as bg


@bg.rule(x="n c ...", scale=bg.param("c", init=1), running_peak=bg.state("c", init=1))
def peak_norm(x, scale, running_peak, *, training=True, eps=1e-5, momentum=0.1):
    if training:
        peak = bg.abs(x).max("n ...")
        running_peak.update(running_peak + momentum * (peak - running_peak))
    else:
        peak = running_peak
    return x / (peak + eps) * scale
