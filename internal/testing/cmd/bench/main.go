// Command bench measures ipoibd against Linux's ib_ipoib in connected mode and against ib_send_bw,
// between two guests or two real hosts.
//
// A round brings up each set-up in turn, alone, and takes one sample of all that the chosen rows
// need of it. Linux is set up twice in a round: how far it differs from itself is the noise.
package main

import (
	"flag"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"ipoibd/internal/testing/lab"
)

const noiseLimit = 0.05

type options struct {
	rows        string
	rounds      int
	seconds     int
	maxTime     time.Duration
	daemonFlags string
	out         string
	profile     bool
	cpus        int
	remote      remoteOptions
}

func parseFlags() (o options) {
	flag.StringVar(&o.rows, "rows", "all", "rows to measure, with commas, of: "+strings.Join(rowKeys(), " "))
	flag.IntVar(&o.rounds, "rounds", 5, "least number of rounds")
	flag.IntVar(&o.seconds, "seconds", 2, "length of one sample")
	flag.DurationVar(&o.maxTime, "max-time", 12*time.Minute, "add rounds while the noise is above 5%, if they end within this time")
	flag.StringVar(&o.daemonFlags, "flags", "", "further flags for every ipoibd")
	flag.StringVar(&o.out, "out", "dist/bench", "`directory` for bench.md, bench.json and bench.svg")
	flag.BoolVar(&o.profile, "profile", false, "save a CPU profile of each ipoibd for each sample, which slows it")
	flag.IntVar(&o.cpus, "cpus", 1, "CPUs of each guest")
	o.remote.declare()
	flag.Parse()
	if o.rounds < 1 || o.seconds < 1 || o.cpus < 1 || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "bench: -rounds, -seconds and -cpus must be at least 1, and there are no other arguments: see -h")
		os.Exit(2)
	}
	return o
}

// bench is one run.
type bench struct {
	options
	t       lab.TB
	a, b    host // a sends
	chosen  []row
	samples map[series][]float64
	setup   string // the name of the one that is up
}

func main() {
	o := parseFlags()
	lab.Main(func(t lab.TB) {
		b := &bench{options: o, t: t, samples: map[series][]float64{}}
		b.run()
	})
}

func (b *bench) run() {
	began := time.Now()
	var err error
	b.chosen, err = chooseRows(b.rows)
	b.check(err)
	b.check(os.MkdirAll(b.out, 0o755))
	var machine string
	if b.remote.hosts == "" {
		machine = b.bootGuests()
	} else {
		machine = b.reachHosts()
	}
	active := slices.DeleteFunc(slices.Clone(setups), func(s setup) bool { return !b.needs(s.name) })

	rounds := 0
	defer func() { b.publish(machine, rounds) }() // what was measured is worth having after a failure too
	for longest := time.Duration(0); rounds < b.rounds || b.isNoisy() && time.Since(began)+longest < b.maxTime; rounds++ {
		roundBegan := time.Now()
		b.t.Logf("round %d", rounds+1)
		for i := range active {
			s := active[(i+rounds)%len(active)] // so that none always follows the same start
			b.setup = s.name
			s.run(b)
		}
		longest = max(longest, time.Since(roundBegan))
	}
}

func (b *bench) isNoisy() bool {
	ratio, ok := b.noise()
	return ok && math.Abs(ratio-1) > noiseLimit
}

func (b *bench) noise() (ratio float64, ok bool) {
	again, first := b.samples[noiseRow.subject], b.samples[noiseRow.baseline]
	if len(again) == 0 || len(first) == 0 {
		return 0, false
	}
	return median(again) / median(first), true
}

func (b *bench) needs(setup string) bool {
	return slices.ContainsFunc(b.chosen, func(r row) bool { return r.subject.setup == setup || r.baseline.setup == setup })
}

// wants reports whether a chosen row needs any of these works from the present set-up.
func (b *bench) wants(works ...string) bool {
	return slices.ContainsFunc(works, func(work string) bool {
		s := series{b.setup, work}
		return slices.ContainsFunc(b.chosen, func(r row) bool { return r.subject == s || r.baseline == s })
	})
}

func (b *bench) sample(work string, measure func() float64) {
	if b.wants(work) {
		value := measure()
		s := series{b.setup, work}
		b.samples[s] = append(b.samples[s], value)
		b.t.Logf("  %-12s %-14s %s", b.setup, work, figure(value))
	}
}

func (b *bench) check(err error) {
	if err != nil {
		b.t.Fatalf("bench: %v", err)
	}
}
