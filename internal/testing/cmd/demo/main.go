// Command demo boots two nodes and shows ipoibd at work between them, on InfiniBand or on SoftRoCE.
package main

import (
	"flag"
	"fmt"
	"time"

	"ipoibd/internal/testing/lab"
)

var softRoCE = flag.Bool("softroce", false, "use SoftRoCE in place of the emulated InfiniBand port")

func main() {
	flag.Parse()
	lab.Main(demo)
}

func demo(t lab.TB) {
	fmt.Println("Building ipoibd ...")
	lab.DaemonBinary(t)
	boot := bootInfiniBand
	if *softRoCE {
		boot = bootSoftRoCE
	}
	a, b := boot(t, lab.Options{Modules: []string{"rdma_ucm"}})

	fmt.Println()
	var daemons []*lab.Daemon
	for _, g := range []*lab.Guest{a, b} {
		flags := fmt.Sprintf("--address 198.51.100.%d/24", g.N)
		prompt(g, "ipoibd "+flags+" &")
		daemons = append(daemons, g.LaunchDaemon("%s", flags))
	}
	for _, d := range daemons {
		d.AwaitReady()
	}
	prompt(b, "iperf3 -s &")
	b.Start("iperf3 -s --forceflush").AwaitOutput("listening", time.Minute)

	show(a, "ping -c 3 -i 0.3 -M do -s 60000 198.51.100.2")
	show(a, "iperf3 -t 3 -c 198.51.100.2")
	show(a, "ipoibd status")
	for _, d := range daemons {
		d.Stop()
	}
	fmt.Println("\nThe adapter is software and the machines are virtual: these speeds say nothing about hardware.")
}

func bootSoftRoCE(t lab.TB, o lab.Options) (a, b *lab.Guest) {
	fmt.Println("Booting two Linux guests with SoftRoCE ...")
	return lab.CabledPair(t, o)
}

func bootInfiniBand(t lab.TB, o lab.Options) (a, b *lab.Guest) {
	fmt.Println("Booting two Linux guests, each with an emulated InfiniBand port on one switch ...")
	l := lab.InfiniBand(t, o, o)
	a, b = l.Guests[0], l.Guests[1]
	fmt.Println("Starting OpenSM on node1, and the kernel's own ib0 on both ...")
	a.StartOpenSM(lab.Subnet{})
	for _, g := range l.Guests {
		g.StartLinuxIPoIB(lab.Datagram, fmt.Sprintf("203.0.113.%d/24", g.N))
	}
	show(a, "grep . /sys/class/net/ib0/mode /sys/class/net/ib0/mtu")
	show(a, "ping -q -c 1 203.0.113.2")
	return a, b
}

func show(g *lab.Guest, line string) {
	fmt.Println()
	prompt(g, line)
	fmt.Print(g.Run("%s", line))
}

func prompt(g *lab.Guest, line string) { fmt.Printf("node%d# %s\n", g.N, line) }
