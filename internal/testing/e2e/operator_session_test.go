//go:build lab

package e2e

import (
	"errors"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/testing/lab"
)

const sharedFile = `peer = ["198.51.100.1/24=192.0.2.1", "198.51.100.2/24=192.0.2.22"]` + "\n"

// TestOperatorSession uses each subcommand on two real nodes that share one file.
func TestOperatorSession(t *testing.T) {
	l := newFaultLab(t)
	a, b := l.newer, l.older
	expect := func(g *lab.Guest, command string, wantCode int, want string) {
		t.Helper()
		out, err := g.Try("%s", command)
		code := 0
		if exit, ok := errors.AsType[*lab.ExitError](err); ok {
			code, out = exit.Code, exit.Output
		} else if err != nil {
			t.Fatal(err)
		}
		t.Logf("%s\n%s", command, out)
		if code != wantCode || !strings.Contains(out, want) {
			t.Errorf("%s: exit %d, want %d and %q", command, code, wantCode, want)
		}
	}
	for _, g := range []*lab.Guest{a, b} {
		g.InstallDaemon()
		g.WriteFile("/tmp/ipoib0.toml", sharedFile)
	}
	expect(a, "ipoibd doctor --config /tmp/ipoib0.toml", 1, "fix: modprobe rdma_ucm")
	a.Run("modprobe rdma_ucm")
	b.Run("modprobe rdma_ucm")
	expect(a, "ipoibd doctor --config /tmp/ipoib0.toml", 0, "rxe0:1 is active, RoCE on eth0")
	expect(a, "ipoibd status", 3, "no ipoibd is running")
	first := a.StartDaemon("--config /tmp/ipoib0.toml")

	expect(b, "ipoibd --config /tmp/ipoib0.toml", 1, "no peer entry has an address of this host")
	second := b.LaunchDaemon("--config /tmp/ipoib0.toml --wait-device --interface ib7")
	second.AwaitOutput("waiting for this node's underlay address", 30*time.Second)
	b.Run("ip addr add 192.0.2.22/24 dev eth0")
	second.AwaitReady()

	expect(b, "ipoibd ping 198.51.100.1 --size 60000 --timeout 10s", 0, "60000 bytes from 192.0.2.1:4755 over rc")
	expect(b, "ping -c 1 -W 10 198.51.100.1", 0, " 0% packet loss")
	expect(b, "ipoibd status", 0, "peer 192.0.2.1:4755: up")
	expect(a, "ipoibd profile heap --output /tmp/heap.pprof", 0, "wrote")

	a.WriteFile("/tmp/ipoib0.toml", sharedFile+"srq = 'off'")
	expect(a, "ipoibd reload", 78, "cannot change srq")
	a.WriteFile("/tmp/ipoib0.toml", sharedFile+"mtu = 9000")
	expect(a, "ipoibd reload", 0, "reloaded")
	expect(a, "ipoibd status", 0, ", mtu 9000\n  daemon:")

	a.Run("ip route add 192.0.2.22/32 dev ipoib0")
	expect(a, "ipoibd doctor --config /tmp/ipoib0.toml", 1, "fix: ip route del 192.0.2.22/32 dev ipoib0")
	a.Run("ip route del 192.0.2.22/32 dev ipoib0")
	first.Stop()
	second.Stop()
	b.Run("ip addr del 192.0.2.22/24 dev eth0")
}
