// Command hostbench measures the ceiling of the worker loop, which emulation hides. One TCP
// stream crosses two real TUN devices, carried in turn by a bare relay and by two workers on
// an RDMA fabric in memory. It runs in network namespaces of its own.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"ipoibd/internal/testing/hosttest"
)

const target = 0.9 // of the relay

var (
	rounds  = flag.Int("rounds", 5, "samples of each carrier")
	length  = flag.Duration("time", 2*time.Second, "length of a sample, after a fifth as long to warm up")
	mtu     = flag.Int("mtu", 65520, "MTU of both interfaces")
	rings   = flag.Bool("rings", false, "receive into rings, not a shared queue")
	profile = flag.String("profile", "", "take one more sample of the workers, and write its CPU profile to `FILE`")
)

// carrier moves packets between the two interfaces until it is stopped.
type carrier func(*link) (stop func() error, err error)

func main() {
	flag.Parse()
	if flag.NArg() > 0 || *rounds < 1 || *length <= 0 || *mtu < 1280 || *mtu > 65520 {
		fmt.Fprintln(os.Stderr, "hostbench: give no arguments, positive -rounds and -time, and an -mtu from 1280 to 65520")
		os.Exit(2)
	}
	os.Exit(hosttest.Isolate(func() int {
		if err := run(); err != nil {
			fmt.Fprintln(os.Stderr, "hostbench:", err)
			return 1
		}
		return 0
	}))
}

func run() error {
	// Each end of a carrier keeps a processor of the runtime; the stream's two ends need theirs.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 4))
	l, err := openLink(*mtu)
	if err != nil {
		return err
	}
	defer l.close()

	carriers := [...]carrier{startRelay, startCopyingRelay, startWorkers}
	var samples [len(carriers)][]float64
	for round := range *rounds {
		for turn := range carriers {
			i := (round + turn) % len(carriers) // none always goes first
			rate, err := sample(l, carriers[i])
			if err != nil {
				return err
			}
			samples[i] = append(samples[i], rate)
		}
		fmt.Fprintf(os.Stderr, "round %d: relay %.2f, with a copy %.2f, workers %.2f Gbit/s\n",
			round+1, samples[0][round], samples[1][round], samples[2][round])
	}
	report(samples[0], samples[1], samples[2])
	if *profile != "" {
		return saveProfile(l, *profile)
	}
	return nil
}

func sample(l *link, start carrier) (gigabits float64, err error) {
	stop, err := start(l)
	if err != nil {
		return 0, err
	}
	gigabits, err = l.stream(*length/5, *length)
	return gigabits, errors.Join(err, stop())
}

func saveProfile(l *link, path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		_, err = sample(l, startWorkers)
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

func report(relay, copying, workers []float64) {
	fmt.Printf("One TCP stream with offloads, MTU %d, %d cores, %d rounds of %v\n\n",
		*mtu, runtime.NumCPU(), *rounds, *length)
	fmt.Println("| Carrier | Median, Gbit/s | Range |\n|---|---|---|")
	row := func(name string, samples []float64) {
		fmt.Printf("| %s | %.2f | %.2f to %.2f |\n", name, median(samples), slices.Min(samples), slices.Max(samples))
	}
	row("Bare relay", relay)
	row("Relay with one copy", copying)
	row("Workers", workers)
	ratio, verdict := median(workers)/median(relay), "met"
	if ratio < target {
		verdict = "missed"
	}
	fmt.Printf("\nRatio %.3f: the target of %v is %s.\n", ratio, target, verdict)
	fmt.Printf("The workers' figure includes one copy of each message, which an adapter would make by DMA.\n"+
		"Against a relay that makes that copy too, the ratio is %.3f.\n", median(workers)/median(copying))
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
