//go:build lab

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

func TestLinuxIPoIB(t *testing.T) {
	lab.LinuxIPoIBModule(t)
	lab.ToolRoot(t)
	l := newLinkLab(t)
	for i, srq := range []string{"on", "off"} {
		for j, first := range []string{"ipoibd", "Linux"} {
			for k, kernel := range lab.Kernels {
				if lab.Soak() || i == j && j == k { // each choice once
					l.run(t, fmt.Sprintf("connected, srq %s, %s first, on %s", srq, first, kernel), func(_ *testing.T, a, b, linux *member) {
						connectsToLinux([]*member{a, b}[k], linux, "--cm native --srq "+srq, first == "Linux")
					})
				}
			}
		}
	}
	l.run(t, "recovery with an SRQ", func(t *testing.T, a, _, linux *member) { recoversWithLinux(t, a, linux, "on") })
	l.run(t, "recovery with rings", func(t *testing.T, _, b, linux *member) { recoversWithLinux(t, b, linux, "off") })
	l.run(t, "on the wire", l.onTheWire)
	l.run(t, "datagram mode", func(_ *testing.T, a, _, linux *member) {
		linux.becomeLinux(lab.Datagram)
		joinAll("--cm native", a)
		exchange(a, linux, datagramMTU)
		a.expectPeer(linux, "rc", 65520) // the mode governs only what Linux sends
	})
	for _, mode := range []lab.IPoIBMode{lab.Connected, lab.Datagram} {
		l.run(t, "rdmacm and "+string(mode)+" mode", func(t *testing.T, _, b, linux *member) {
			linux.becomeLinux(mode)
			requests := linux.CMCounter("tx_msgs", "req") + linux.CMCounter("rx_msgs", "req")
			joinAll("--cm rdmacm", b)
			exchange(b, linux, datagramMTU)
			b.expectPeer(linux, "ud", datagramMTU)
			if linux.CMCounter("tx_msgs", "req")+linux.CMCounter("rx_msgs", "req") != requests {
				t.Error("one side tried to connect")
			}
		})
	}
}

// watchHandshakes returns a check that Linux's CM has both dialled and accepted, with no refusal.
func watchHandshakes(linux *member) (check func()) {
	counts := map[[2]string]int{}
	for _, group := range []string{"tx_msgs", "rx_msgs"} {
		for _, message := range []string{"req", "rep", "rtu", "rej"} {
			counts[[2]string{group, message}] = linux.CMCounter(group, message)
		}
	}
	return func() {
		linux.t.Helper()
		for name, before := range counts {
			if grew := linux.CMCounter(name[0], name[1]) - before; (grew > 0) == (name[1] == "rej") {
				linux.t.Errorf("Linux's CM counter %v grew by %d", name, grew)
			}
		}
	}
}

func connectsToLinux(ours, linux *member, flags string, linuxFirst bool) {
	first, second := linux, ours
	if !linuxFirst {
		first, second = ours, linux
		joinAll(flags, ours)
	}
	linux.becomeLinux(lab.Connected)
	checkHandshakes := watchHandshakes(linux)
	if linuxFirst {
		joinAll(flags, ours)
	}
	exchange(first, second, bigPacket)
	checkHandshakes()
	ours.expectPeer(linux, "rc", 65520)
}

func recoversWithLinux(t *testing.T, ours, linux *member, srq string) {
	withoutDaemon := ours.Resources()
	driver := linux.becomeLinux(lab.Connected)
	idleLinux := linux.Resources()
	joinAll("--cm native --srq "+srq, ours)
	resumes := func(after string) {
		t.Helper()
		t.Logf("traffic flowed %v after %s", reachEachOther(ours, linux), after)
		ours.pingWhole(linux, bigPacket)
		linux.pingWhole(ours, bigPacket)
	}
	resumes("the start")

	ours.daemon.Kill()
	ours.AwaitResources(withoutDaemon)
	ours.daemon = ours.daemon.Again()
	ours.awaitOpen()
	awaitHoldings := ours.watchHoldings()
	resumes("the daemon was killed")

	driver.Down()
	driver.Up()
	resumes("ib0 went down and up")

	driver.Unload()
	driver.Load()
	resumes("the module was reloaded")

	if out, err := ours.daemon.Command("ping %s --count 1", linux.ip); err != nil || !strings.Contains(out, "over ud") {
		t.Errorf("ipoibd ping to Linux: %v: %s", err, out)
	}

	driver.Down()
	awaitHoldings()
	driver.Up()
	resumes("a longer absence")
	ours.daemon.Stop()
	ours.AwaitResources(withoutDaemon)
	linux.AwaitResources(idleLinux)
}
