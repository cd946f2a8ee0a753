package main

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// profiler runs for a second longer than a sample. Saving takes CPU time, so all must end first.
type profiler struct {
	process
	save func()
}

// sampleTraffic is sample, under the profilers that were asked for.
func (b *bench) sampleTraffic(work string, daemons []daemon, measure func() reading) {
	b.sample(work, func() reading {
		var profilers []profiler
		if b.perf {
			profilers = append(profilers, b.profileHost(work, b.a), b.profileHost(work, b.b))
			for _, p := range profilers { // they start side by side, since an emulated one takes seconds
				p.AwaitOutput("recording", patience)
			}
		}
		if b.profile {
			for _, d := range daemons {
				profilers = append(profilers, b.profileDaemon(work, d))
			}
		}
		r := measure()
		for _, p := range profilers {
			_, err := p.Wait(patience)
			b.check(err)
		}
		for _, p := range profilers {
			p.save()
		}
		return r
	})
}

func (b *bench) profileDaemon(work string, d daemon) profiler {
	p, _ := d.host.start(fmt.Sprintf("%s profile cpu --pid %d --duration %ds --output %[1]s.pprof", d.binary, d.pid, b.seconds+1))
	return profiler{p, func() {
		data, err := base64.StdEncoding.DecodeString(d.host.Run("base64 %s.pprof && rm %[1]s.pprof", d.binary))
		b.check(err)
		b.saveProfile(work, d.host, "pprof", data)
	}}
}

// profileHost records all of a host's CPUs, and saves perf's report by program and by function.
func (b *bench) profileHost(work string, h *host) profiler {
	file := strings.TrimSpace(h.Run("mktemp /var/tmp/ipoibd-bench.XXXXXX"))
	remove := undo(b.t, func() { h.Run("rm -f %s %[1]s.old", file) })
	p, _ := h.start(fmt.Sprintf("perf record -q -a -F 499 --no-buildid --no-buildid-cache -o %s -- sh -c 'echo recording; exec sleep %d'",
		file, b.seconds+1))
	return profiler{p, func() {
		const report = "perf report -i %[1]s --stdio -q -n --percent-limit 0.1 --sort "
		b.saveProfile(work, h, "perf.txt", []byte(h.Run(report+"comm && "+report+"dso,symbol", file)))
		remove()
	}}
}

func (b *bench) saveProfile(work string, h *host, kind string, data []byte) {
	end := map[*host]string{b.a: "a", b.b: "b"}[h]
	b.check(os.WriteFile(filepath.Join(b.out, fmt.Sprintf("%s-%s-%s.%s", b.setup, work, end, kind)), data, 0o644))
}
