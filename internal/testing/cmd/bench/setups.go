package main

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"ipoibd/internal/testing/lab"
)

const (
	overlayA, overlayB, overlayFrozen = "198.51.100.1", "198.51.100.2", "198.51.100.3"

	daemonLink    = "ipoib-bench"
	frozenNetns   = "ipoib-bench"
	frozenPort    = "4756"
	holderPackage = "./internal/testing/cmd/holder"
	patience      = time.Minute
)

// setup is one way of joining the hosts. Its run brings that up, samples it and takes it down.
type setup struct {
	name   string
	daemon bool
	run    func(*bench)
}

var setups = []setup{
	{"linux", false, (*bench).linux},
	{"ipoibd", true, func(b *bench) { b.daemons("") }},
	{"rings", true, func(b *bench) { b.daemons("--srq off") }},
	{"linux-again", false, (*bench).linux},
	{"to-linux", true, (*bench).toLinux},
	{"raw", false, (*bench).raw},
	{"frozen", true, (*bench).frozen},
	{"crowd", true, (*bench).crowd},
}

func (b *bench) needsDaemon() bool {
	return slices.ContainsFunc(setups, func(s setup) bool { return s.daemon && b.needs(s.name) })
}

func (b *bench) linux() {
	b.a.linuxUp()
	b.b.linuxUp()
	l := b.openLink(b.b.linux)
	l.sampleAll(b.a.linuxLink)
	l.close()
	b.a.linuxDown()
	b.b.linuxDown()
}

func (b *bench) daemons(flags string) {
	l := b.openPair(flags)
	b.sample("idle", func() float64 { return b.idleCPU(l.daemons[0]) })
	l.sampleAll(daemonLink)
	l.close()
}

func (b *bench) toLinux() {
	restore := b.a.freeCM()
	b.b.linuxUp()
	d := b.startDaemon(b.a, fmt.Sprintf("--cm native --address %s/24", b.a.linux))
	l := b.openLink(b.b.linux, d)
	l.sampleTCP("tcp", "")
	l.close()
	b.b.linuxDown()
	restore()
}

// frozen adds a third daemon, beside the receiver, and stops it while a stream is flowing to it.
func (b *bench) frozen() {
	b.b.Run("ip netns add %s", frozenNetns)
	deleteNetns := undo(b.t, func() { b.b.Run("ip netns delete %s", frozenNetns) })
	third := b.startDaemon(b.b, fmt.Sprintf("--netns %s --address %s/24 --listen %s --peer %s=%s",
		frozenNetns, overlayFrozen, withPort(b.b.underlay, frozenPort), overlayA, b.a.underlay))
	first := b.startDaemon(b.a, fmt.Sprintf("%s --peer %s=%s",
		staticFlags(overlayA, b.a, overlayB, b.b), overlayFrozen, withPort(b.b.underlay, frozenPort)))
	second := b.startDaemon(b.b, staticFlags(overlayB, b.b, overlayA, b.a))
	l := b.openLink(overlayB, first, second)
	b.reach(overlayFrozen)
	l.sampleTCP("alone", "")

	server := b.startServer("ip netns exec "+frozenNetns, overlayFrozen)
	client := b.startBulk(overlayFrozen)
	third.Signal(syscall.SIGSTOP)
	l.sampleTCP("beside", "")

	kill(client)
	kill(server)
	kill(third)
	l.close()
	deleteNetns()
}

// crowd gives each daemon 1,000 more peers, which connect and then only probe. A daemon with a --peer entry
// takes all that come from its address for that one node, so there they must not pose as ipoibd nodes.
func (b *bench) crowd() {
	l := b.openPair("")
	l.sampleTCP("alone", "")
	d := l.daemons[1]
	before := b.kibibytes(d, "VmRSS")
	var holders []process
	held := 0
	for _, total := range []int{100, 1000} {
		for _, ends := range [][2]host{{b.a, b.b}, {b.b, b.a}} {
			p, _ := ends[0].start(fmt.Sprintf("%s -probe=%t -first %d -count %d %s",
				ends[0].Install(lab.Build(b.t, holderPackage)), b.discovers(), held, total-held, ends[1].underlay))
			holders = append(holders, p)
		}
		for _, p := range holders {
			p.AwaitOutput("holding", 5*patience)
		}
		held = total
		b.sample(fmt.Sprint("memory-", total), func() float64 { return (b.kibibytes(d, "VmRSS") - before) / float64(total) })
		b.sample(fmt.Sprint("locked-", total), func() float64 { return (b.kibibytes(d, "VmPin") + b.kibibytes(d, "VmLck")) / 1024 })
	}
	b.sample("idle-1000", func() float64 { return b.idleCPU(d) })
	l.sampleTCP("beside", "")
	for _, d := range l.daemons {
		if n := b.status(d).Connections.Inbound.Established; n < held {
			b.t.Fatalf("bench: a daemon kept only %d of its %d idle connections", n, held)
		}
	}
	for _, p := range holders {
		p.Signal(syscall.SIGKILL)
	}
	for _, p := range holders {
		kill(p)
	}
	l.close()
}

// discovers reports whether the daemons find each other, as with default flags. Real hosts
// are told of each other instead, which works on every fabric.
func (b *bench) discovers() bool { return b.remote.hosts == "" }

func (b *bench) openPair(flags string) *link {
	baseA, baseB := "--address "+overlayA+"/24", "--address "+overlayB+"/24"
	if !b.discovers() {
		baseA, baseB = staticFlags(overlayA, b.a, overlayB, b.b), staticFlags(overlayB, b.b, overlayA, b.a)
	}
	return b.openLink(overlayB, b.startDaemon(b.a, baseA+" "+flags), b.startDaemon(b.b, baseB+" "+flags))
}

func staticFlags(address string, h host, peerAddress string, peer host) string {
	return fmt.Sprintf("--address %s/24 --listen %s --peer %s=%s", address, h.underlay, peerAddress, peer.underlay)
}

func withPort(address, port string) string {
	if strings.Contains(address, ":") {
		return lab.Quote("[" + address + "]:" + port)
	}
	return address + ":" + port
}

type daemon struct {
	process
	host   host
	pid    int
	binary string
}

func (b *bench) startDaemon(h host, flags string) daemon {
	d := daemon{host: h, binary: h.Install(lab.DaemonBinary(b.t))}
	d.process, d.pid = h.start(fmt.Sprintf("%s --interface %s %s %s", d.binary, daemonLink, flags, b.daemonFlags))
	return d
}

func kill(p process) {
	p.Signal(syscall.SIGKILL)
	_, _ = p.Wait(patience) // it reports the signal
}
