// Command demo boots two nodes and shows ipoibd at work between them.
package main

import (
	"fmt"
	"time"

	"ipoibd/internal/testing/lab"
)

func main() { lab.Main(demo) }

func demo(t lab.TB) {
	fmt.Println("Building ipoibd ...")
	lab.DaemonBinary(t)
	fmt.Println("Booting two Linux guests with SoftRoCE ...")
	a, b := lab.CabledPair(t, lab.Options{Modules: []string{"rdma_ucm"}})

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

	for _, line := range []string{
		"ping -c 3 -i 0.3 -M do -s 60000 198.51.100.2",
		"iperf3 -t 3 -c 198.51.100.2",
		"ipoibd status",
	} {
		fmt.Println()
		prompt(a, line)
		fmt.Print(a.Run("%s", line))
	}
	for _, d := range daemons {
		d.Stop()
	}
	fmt.Println("\nThe adapter is software and the machines are virtual: these speeds say nothing about hardware.")
}

func prompt(g *lab.Guest, line string) { fmt.Printf("node%d# %s\n", g.N, line) }
