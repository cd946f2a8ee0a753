//go:build lab

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/testing/lab"
)

type departure string

const (
	peerStopped    departure = "stopped"
	peerKilled     departure = "killed"
	peerPoweredOff departure = "powered off"
)

// outage is one way for a peer to go and come back.
type outage struct {
	How           departure
	Loaded        bool
	SurvivorFirst bool
}

// downWithin is the time that docs/lifecycle.md states.
func (o outage) downWithin() time.Duration {
	switch {
	case o.How == peerStopped:
		return 3 * time.Second
	case o.Loaded:
		return 4 * time.Second
	default:
		return 10 * time.Second
	}
}

func (o outage) happen(t *testing.T, survivor, victim *subject) {
	t.Logf("%+v", o)
	survivor.Reach(victim.ip, afterPeerReturns)
	var load *lab.Traffic
	if o.Loaded {
		load = survivor.load(victim)
		back := victim.load(survivor)
		back.Wait(300 * time.Millisecond)
		if o.How != peerPoweredOff {
			defer back.Stop()
		}
		defer load.Stop()
	}

	switch o.How {
	case peerStopped:
		victim.daemon.Signal(syscall.SIGTERM)
	case peerKilled:
		victim.daemon.Kill()
	case peerPoweredOff:
		victim.PowerOff()
	}
	left := time.Now()
	noticed := survivor.awaitDown(victim).Sub(left)
	if noticed > o.downWithin() {
		t.Errorf("the peer showed as down after %v, want at most %v", noticed, o.downWithin())
	}
	if _, err := survivor.Try("ping -c 1 -W 0.2 -M do -s 65492 %s", victim.ip); err == nil {
		t.Error("a dead peer answered")
	}
	if o.Loaded && !o.SurvivorFirst {
		load.Stop()
	}

	if o.How == peerPoweredOff {
		victim.Boot()
	} else if _, err := victim.daemon.Wait(settleTime); err != nil && o.How == peerStopped {
		t.Fatal(err)
	}
	victim.daemon = victim.daemon.Again()
	victim.awaitOpen()
	from, to := victim, survivor
	if o.SurvivorFirst {
		from, to = to, from
	}
	t.Logf("down after %v, traffic %v after its return", noticed, from.Reach(to.ip, afterPeerReturns))
	if route := survivor.Run("ip route get %s", victim.ip); strings.Contains(route, "mtu") {
		t.Errorf("the path MTU was lowered: %s", route)
	}
}

// outages has each pair of choices for a daemon that ends.
var outages = []outage{
	{peerStopped, false, true}, {peerStopped, true, false}, {peerKilled, false, false}, {peerKilled, true, true},
}

// someOutages has each choice once, unless this is a soak.
func someOutages() []outage {
	if lab.Soak() {
		return outages
	}
	return []outage{{peerStopped, false, false}, {peerKilled, true, true}}
}

func survives(meet meeting, flags string, outages ...outage) func(t *testing.T, a, b *subject) {
	return func(t *testing.T, a, b *subject) {
		meet.start(a, flags, b, flags)
		untouched := a.watchInterface()
		for _, o := range outages {
			o.happen(t, a, b)
		}
		untouched()
		a.Run("ping -c 1 -W 5 -M do -s 65492 %s", b.ip)

		a.daemon.Signal(syscall.SIGKILL)
		b.daemon.Kill()
		a.daemon.Kill()
		a.daemon, b.daemon = a.daemon.Again(), b.daemon.Again()
		a.awaitOpen()
		b.awaitOpen()
		b.load(a) // so that their requests cross
		t.Logf("traffic %v after both restarted", a.Reach(b.ip, afterPeerReturns))
	}
}

func TestPeerReturns(t *testing.T) {
	l := newFaultLab(t, "rdma_ucm")
	l.run(t, "configured", lab.Linux61, survives(byPeerEntry, "--srq on", outages...))
	l.run(t, "discovered", lab.Linux612, survives(byDiscovery, "--srq off", someOutages()...))
	l.run(t, "configured, powered off", lab.Linux612, survives(byPeerEntry, "--srq off", outage{peerPoweredOff, false, false}))
	if lab.Soak() {
		l.run(t, "discovered, powered off", lab.Linux61, survives(byDiscovery, "--srq on", outage{peerPoweredOff, true, true}))
		l.run(t, "configured, powered off", lab.Linux61,
			survives(byPeerEntry, "--srq on", outage{peerPoweredOff, false, true}, outage{peerPoweredOff, true, false}))
	}
}

func TestNativeCMRecovers(t *testing.T) {
	l := newFaultLab(t)
	l.run(t, "peer returns", lab.Linux61, survives(byNativeCM, "", someOutages()...))
	l.run(t, "fabric returns", lab.Linux61, outlasts(byNativeCM, linkLoss, deviceLoss))
	count := 20
	if lab.Soak() {
		count = 100
	}
	l.run(t, "cycles", lab.Linux612, cycles(byNativeCM, count))
}

// fabricFault is a pair of commands that take the fabric from a guest and give it back.
type fabricFault struct{ begin, end string }

var (
	linkLoss    = fabricFault{"ip link set eth0 down", "ip link set eth0 up"}
	deviceLoss  = fabricFault{"rdma link delete rxe0", "rdma link add rxe0 type rxe netdev eth0"}
	addressLoss = fabricFault{"ip -4 address flush dev eth0", "ip address add $IPV4/24 dev eth0"}
	// The link's going down gives the guest its usual address again.
	gidChange = fabricFault{"ip -6 address flush dev eth0", "ip address add fe80::99/64 dev eth0 nodad"}
)

func (s *subject) alterFabric(command string) {
	s.t.Helper()
	if _, err := s.TryFor(afterFabricReturns, "IPV4=%v; %s", s.Addr(), command); err != nil {
		s.t.Fatal(err)
	}
}

func outlasts(meet meeting, faults ...fabricFault) func(t *testing.T, a, b *subject) {
	return func(t *testing.T, a, b *subject) {
		meet.start(a, "", b, "")
		a.Reach(b.ip, afterPeerReturns)
		untouchedA, untouchedB := a.watchInterface(), b.watchInterface()
		a.load(b)
		for _, fault := range faults {
			began := time.Now()
			b.alterFabric(fault.begin)
			b.awaitCarrier("0")
			noticed := time.Since(began)
			b.alterFabric(fault.end)
			t.Logf("%s: no carrier after %v, traffic %v after the fabric's return",
				fault.begin, noticed, a.Reach(b.ip, afterFabricReturns))
			b.awaitCarrier("1")
		}
		untouchedA()
		untouchedB()
	}
}

func TestFabricReturns(t *testing.T) {
	l := newFaultLab(t, "rdma_ucm")
	l.run(t, "configured", lab.Linux612, outlasts(byPeerEntry, linkLoss, addressLoss, deviceLoss))
	l.run(t, "discovered", lab.Linux61, outlasts(byDiscovery, gidChange, linkLoss, deviceLoss))
	if lab.Soak() {
		l.run(t, "configured", lab.Linux61, outlasts(byPeerEntry, linkLoss, addressLoss, deviceLoss))
		l.run(t, "discovered", lab.Linux612, outlasts(byDiscovery, gidChange, linkLoss, deviceLoss))
	}
	l.run(t, "device absent at start", lab.Linux612, waitsForDevice)
	l.run(t, "renumbered", lab.Linux612, followsRenumbering)
}

func waitsForDevice(t *testing.T, a, b *subject) {
	b.alterFabric(deviceLoss.begin)
	a.launch(byPeerEntry(a, b))
	b.launch(byPeerEntry(b, a) + " --wait-device")
	b.daemon.AwaitOutput("waiting to open the RDMA port", settleTime)
	b.awaitCarrier("0")
	if b.daemon.Status().Healthy {
		t.Error("the daemon calls itself healthy without a device")
	}
	untouched := b.watchInterface()
	b.alterFabric(deviceLoss.end)
	t.Logf("traffic %v after the device came", b.Reach(a.ip, afterFabricReturns))
	b.awaitCarrier("1")
	untouched()
}

func followsRenumbering(t *testing.T, a, b *subject) {
	const file, renumbered = "/tmp/renumbered.toml", "192.0.2.99"
	a.WriteFile(file, fmt.Sprintf("peer = ['%s=%v']", b.ip, b.Addr()))
	a.launch("--config " + file)
	b.launch(fmt.Sprintf("--peer %s=%v", a.ip, a.Addr()))
	a.Reach(b.ip, settleTime)
	untouched := b.watchInterface()
	b.Run("ip -4 address flush dev eth0; ip address add %s/24 dev eth0", renumbered)
	a.WriteFile(file, fmt.Sprintf("peer = ['%s=%s']", b.ip, renumbered))
	if _, err := a.daemon.Command("reload"); err != nil {
		t.Fatal(err)
	}
	t.Logf("traffic %v after the peer was told", b.Reach(a.ip, afterFabricReturns))
	untouched()
}
