//go:build lab

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

// setup is how one end receives, and which extensions it offers.
type setup struct{ srq, offload, batch bool }

func (s setup) flags() string {
	srq := "off"
	if s.srq {
		srq = "auto"
	}
	return fmt.Sprintf("--srq %s --offload=%t --batch=%t", srq, s.offload, s.batch)
}

func (s setup) mode() string {
	if s.srq {
		return "srq"
	}
	return "rings"
}

func (s setup) srqBit() string {
	if s.srq {
		return "0x01"
	}
	return "0x00"
}

func (s setup) agreedWith(other setup) (extensions []string) {
	if s.offload && other.offload {
		extensions = append(extensions, "offload")
	}
	if s.batch && other.batch {
		extensions = append(extensions, "batch")
	}
	return extensions
}

// pairings has every two receive modes, and the extensions on, off and mismatched.
var pairings = []struct {
	name string
	a, b setup
}{
	{"SRQ and SRQ, extensions on", setup{true, true, true}, setup{true, true, true}},
	{"rings and rings, extensions off", setup{false, false, false}, setup{false, false, false}},
	{"SRQ and rings, extensions at one end", setup{true, true, true}, setup{false, false, false}},
}

func TestCarriesIP(t *testing.T) {
	runPairings := func(t *testing.T, first, second lab.Kernel) {
		lab.DaemonBinary(t)
		modules := []string{"rdma_ucm"}
		l := lab.Shared(t, lab.Options{Kernel: first, Modules: modules}, lab.Options{Kernel: second, Modules: modules})
		for i, p := range pairings {
			size := uint64(50 << 20)
			if i > 0 && !lab.Soak() {
				size = 16 << 20 // which still goes round an SRQ
			}
			t.Run(p.name, func(t *testing.T) {
				carriesIP(t, l.Switch, newSubject(t, l.Guests[0]), p.a, newSubject(t, l.Guests[1]), p.b, size)
			})
		}
	}
	if !lab.Soak() {
		runPairings(t, lab.Linux612, lab.Linux61) // each kernel still sends and receives in each mode
		return
	}
	for _, kernel := range lab.Kernels {
		t.Run(string(kernel), func(t *testing.T) { runPairings(t, kernel, kernel) })
	}
}

func carriesIP(t *testing.T, wire *lab.Switch, a *subject, aSetup setup, b *subject, bSetup setup, size uint64) {
	aBaseline, bBaseline := a.Resources(), b.Resources()
	capture := wire.Capture()
	meeting(byDualStackEntries).start(a, aSetup.flags(), b, bSetup.flags())
	a.Run("ping -c 1 -W 5 -M do -s 56 %s", b.ip) // the only packet, to a cold peer
	pcap := capture.Stop(t)

	for _, way := range []struct {
		from, to      *subject
		ours, theirs  setup
		streamAddress string
	}{{a, b, aSetup, bSetup, b.ip}, {b, a, bSetup, aSetup, a.ipv6()}} {
		from, to := way.from, way.to
		from.Run("ping -c 1 -W 5 -M do -s 65492 %s", to.ip)
		from.Run("ping -c 1 -W 5 -M do -s 65472 %s", to.ipv6())
		from.Transfer(to.Guest, way.streamAddress, int64(size))

		s := from.daemon.Status()
		peer, want := s.Peers[0], way.ours.agreedWith(way.theirs)
		if s.ReceiveMode != way.ours.mode() || peer.MTU != 65520 || !slices.Equal(peer.Extensions, want) || peer.Sent.Bytes < size {
			t.Errorf("%v has %s and %+v, want %s and extensions %q", from.Guest, s.ReceiveMode, peer, way.ours.mode(), want)
		}
	}

	frames := dissect(t, pcap)
	for s, bit := range map[*subject]string{a: aSetup.srqBit(), b: bSetup.srqBit()} {
		sender := newMember(t, s.Guest)
		sender.sent(frames, dissection{"req.srq": bit})
		sender.sent(frames, dissection{"rep.srq": bit})
	}

	stopsUnderLoad(t, a, b)
	a.AwaitResources(aBaseline)
	b.AwaitResources(bBaseline)
}

func stopsUnderLoad(t *testing.T, a, b *subject) {
	there, back := a.StartStream(b.Guest, b.ip, 0), b.StartStream(a.Guest, a.ip, 0)
	lab.Eventually(t, settleTime, func() error {
		return atLeast("bytes streamed each way", uint64(min(there.Received(), back.Received())), 1<<20)
	})
	for _, s := range []*subject{a, b} {
		took := s.daemon.Stop()
		t.Logf("%v stopped in %v", s.Guest, took)
		if took > 2*time.Second {
			t.Errorf("%v took %v to stop, want at most 2 s", s.Guest, took)
		}
		s.expect(1, "ip link show ipoib0", "does not exist")
	}
}

func TestFlowsStayInOrder(t *testing.T) {
	lab.DaemonBinary(t)
	modules := []string{"rdma_ucm"}
	// With four CPUs, one worker has two threads and more workers have one each.
	l := lab.New(t, lab.Options{CPUs: 4, Modules: modules}, lab.Options{Kernel: lab.Linux61, CPUs: 2, Modules: modules})
	for _, c := range []struct {
		a, b  int
		flags string
	}{{2, 2, "--srq on"}, {4, 3, "--srq off"}, {1, 4, "--batch=false"}} {
		t.Run(fmt.Sprintf("%d and %d workers", c.a, c.b), func(t *testing.T) {
			a, b := newSubject(t, l.Guests[0]), newSubject(t, l.Guests[1])
			const flags = "--memory 48MiB --workers %d %s"
			meeting(byPeerEntry).start(a, fmt.Sprintf(flags, c.a, c.flags), b, fmt.Sprintf(flags, c.b, c.flags))
			const packets = 3200
			var receivers []*lab.Traffic
			for from, to := range map[*subject]*subject{a: b, b: a} {
				u := lab.UDP{To: to.ip, Size: 200, Flows: 16, Burst: 64, Interval: 20 * time.Millisecond, Answer: true, Packets: packets}
				receivers = append(receivers, to.ReceiveUDP(u))
				u.Packets = 0 // overload may drop some
				from.SendUDP(u)
			}
			for _, receiver := range receivers {
				if got := receiver.Wait(lab.CommandTimeout); got.Packets != packets || got.Reordered+got.Corrupt > 0 {
					t.Errorf("received %+v, want %d in order", got, packets)
				}
			}
			for s, workers := range map[*subject]int{a: c.a, b: c.b} {
				if got := s.daemon.Status(); got.Workers != workers || got.Connections.Outbound.Established < min(workers, 2) {
					t.Errorf("%v did not spread its flows over %d workers: %+v", s.Guest, workers, got.Link)
				}
			}
			if want := fmt.Sprintf("split=%t", c.a == 1); !strings.Contains(a.daemon.Log(), want) {
				t.Errorf("the log lacks %s:\n%s", want, a.daemon.Log())
			}
			a.Transfer(b.Guest, b.ip, 2<<20)
			b.Transfer(a.Guest, a.ip, 2<<20)
		})
	}
}

func TestEightDaemonsInOneGuest(t *testing.T) {
	lab.DaemonBinary(t)
	g := lab.Shared(t, lab.Options{Modules: []string{"rdma_ucm"}}).Guests[0]
	const count = 8
	underlay := func(i int) string { return fmt.Sprintf("192.0.2.%d", 101+i) }
	var nodes []*subject
	var entries []string
	for i := range count {
		g.Run("ip address add %s/24 dev eth0", underlay(i))
		s := &subject{Guest: g.AddNetns(fmt.Sprint("node", i)), t: t, ip: fmt.Sprintf("198.51.100.%d", 101+i)}
		nodes, entries = append(nodes, s), append(entries, fmt.Sprintf(`"%s/24=%s"`, s.ip, underlay(i)))
	}
	g.WriteFile("/tmp/all.toml", "memory = '8MiB'\npeer = ["+strings.Join(entries, ", ")+"]\n")
	for i, s := range nodes {
		s.daemon = s.LaunchDaemon("--config /tmp/all.toml --listen %s --srq %s", underlay(i), []string{"on", "off"}[i%2])
	}
	for _, s := range nodes {
		s.awaitOpen()
	}
	for _, from := range nodes {
		for _, to := range nodes {
			if from != to {
				from.Reach(to.ip, afterPeerReturns)
			}
		}
	}
	nodes[0].Transfer(nodes[count-1].Guest, nodes[count-1].ip, 1<<20)
	for _, s := range nodes {
		s.daemon.Await(settleTime, "connected to all the others", func(st status.Status) bool {
			return st.Connections.Outbound.Established == count-1 && st.Connections.Inbound.Established == count-1
		})
	}
}
