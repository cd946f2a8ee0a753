// Command hostbench measures what emulation hides, without guests. It runs in network namespaces of its own.
//
//	relay    one TCP stream crosses two real TUN devices, carried by a bare relay or by two workers
//	scaling  one worker or two, with an interface in memory, so that nothing but the daemon limits them
//	incast   32 nodes send into one on a simulated 100 Gb/s link, in virtual time
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"ipoibd/datapath"
	"ipoibd/internal/config"
	"ipoibd/internal/testing/fake"
	"ipoibd/internal/testing/hosttest"
	"ipoibd/internal/testing/sim"
)

const allGroups = "relay,scaling,incast"

var (
	groups  = flag.String("rows", allGroups, "groups of rows to measure, with commas")
	rounds  = flag.Int("rounds", 5, "samples of each row")
	length  = flag.Duration("time", time.Second, "length of a sample, after a fifth as long to warm up")
	mtu     = flag.Int("mtu", 65520, "MTU of the interfaces, except in the incast")
	rings   = flag.Bool("rings", false, "receive into rings, not a shared queue")
	split   = flag.Bool("split", false, "in the relay rows, give each worker two threads")
	profile = flag.String("profile", "", "take one more sample of each row, and write its CPU profile into `DIRECTORY`")
	buffers = numbersFlag("receive-buffers", "add a relay row for workers with each of these `numbers` of receive buffers, such as 8,32,128")
	memory  = numbersFlag("memory", "add a relay row for workers with each of these `numbers` of MiB for both pools, such as 1,4,16")
)

func numbersFlag(name, usage string) *[]int {
	var numbers []int
	flag.Func(name, usage, func(list string) error {
		for word := range strings.SplitSeq(list, ",") {
			n, err := strconv.ParseUint(word, 10, 16)
			if err != nil || n == 0 {
				return fmt.Errorf("%q is not a number from 1 to 65535", word)
			}
			numbers = append(numbers, int(n))
		}
		return nil
	})
	return &numbers
}

func among(list, group string) bool { return slices.Contains(strings.Split(list, ","), group) }

func main() {
	flag.Parse()
	unknown := slices.ContainsFunc(strings.Split(*groups, ","), func(group string) bool { return !among(allGroups, group) })
	if flag.NArg() > 0 || unknown || *rounds < 1 || *length <= 0 || *mtu < 1280 || *mtu > 65520 {
		fmt.Fprintf(os.Stderr, "hostbench: give no arguments, -rows of %s, positive -rounds and -time, and an -mtu from 1280 to 65520\n", allGroups)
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
	// Each thread of a carrier keeps a processor of the runtime; the stream's two ends need theirs.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 6))
	var rows []*row
	if among(*groups, "relay") {
		l, err := openLink(*mtu)
		if err != nil {
			return err
		}
		defer l.close()
		rows = relayRows(l)
	}
	if among(*groups, "scaling") {
		rows = slices.Concat(rows, scalingRows("tcp", "bulk TCP", bulkTCP()), scalingRows("udp", "64-byte UDP", smallUDP()))
	}
	if err := measureRows(rows); err != nil || !among(*groups, "incast") {
		return err
	}
	return simulateIncast()
}

func relayRows(l *link) []*row {
	copying := &row{key: "copying-relay", title: "The relay with the adapter's copy", sample: l.carriedBy(startCopyingRelay)}
	rows := []*row{{key: "relay", title: "One TCP stream over TUN: a bare relay", sample: l.carriedBy(startRelay)}, copying}
	add := func(key, detail string, budget datapath.Budget) {
		rows = append(rows, &row{key: key, title: "Workers" + detail + ", against that relay", sample: l.carriedBy(workers(budget)), baseline: copying})
	}
	add("workers", "", datapath.Budget{})
	for _, n := range *buffers {
		add(fmt.Sprint("buffers-", n), fmt.Sprintf(" with %d receive buffers", n), datapath.Budget{ReceiveBuffers: n})
	}
	for _, n := range *memory {
		add(fmt.Sprint("memory-", n), fmt.Sprintf(" with %d MiB", n), datapath.Budget{Memory: n << 20})
	}
	return rows
}

func scalingRows(key, title string, t traffic) []*row {
	one := &row{key: key + "-1", title: "In memory, " + title + ": one worker", sample: looped(1, t)}
	return []*row{one, {key: key + "-2", title: "Two workers, against one", sample: looped(2, t), baseline: one}}
}

func measureRows(rows []*row) error {
	if err := sampleInRounds(rows); err != nil || len(rows) == 0 {
		return err
	}
	fmt.Println("\n| Work | Gb/s, median (range) | CPU s/GB | Ratio |\n|---|---|---|---|")
	for _, r := range rows {
		r.print()
	}
	fmt.Printf("\nMTU %d with offloads, %d cores, %d rounds of %v. CPU time is the whole process's, with both ends of a stream.\n"+
		"The workers' adapter is in memory, and copies each message where a real one would use DMA.\n", *mtu, runtime.NumCPU(), *rounds, *length)
	if *profile == "" {
		return nil
	}
	if err := os.MkdirAll(*profile, 0o755); err != nil {
		return err
	}
	for _, r := range rows {
		if err := r.saveProfile(filepath.Join(*profile, r.key+".pprof")); err != nil {
			return err
		}
	}
	return nil
}

func simulateIncast() error {
	incast := sim.HundredGigabit()
	if *rings {
		incast.SRQ = config.Off
	}
	o, err := incast.Run(1)
	if err != nil {
		return fmt.Errorf("the simulation failed in %w", err)
	}
	gigabits := func(r fake.Rate) float64 { return float64(r) / float64(fake.Gigabit) }
	fmt.Println("\n| Simulated | Gb/s | The receiver's CPU can take | Ratio | Slowest sender, against an equal share |\n|---|---|---|---|---|")
	fmt.Printf("| %d senders into one node at %g Gb/s | %.1f | %.1f | %.2f | %.2f |\n",
		incast.Senders, gigabits(incast.Wire.Rate), gigabits(o.Rate), gigabits(o.Ceiling), o.Efficiency(), o.LeastShare())
	fmt.Printf("\nThe costs are assumed: %v a packet, %v a KiB and %v a firmware command. All had connected after %v.\n",
		incast.Costs.Packet, incast.Costs.Kibibyte, incast.Costs.Command, o.Connected.Round(time.Millisecond))
	return nil
}
