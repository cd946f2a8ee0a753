package tun

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestRoutesOfEveryKind(t *testing.T) {
	d := running(t, 1, false)
	must(t, d.Apply(Settings{MTU: 1500, Addresses: usual().Addresses}))
	otherInterface(t)
	ip(t,
		"route add default via 198.51.100.254",
		"route add 203.0.113.1 via 198.51.100.3 metric 20",
		"route add 203.0.113.1 via 198.51.100.2 metric 10",
		"route add 203.0.113.1 via 198.51.100.4 metric 1 table 1000",
		"route add 203.0.113.2 via 198.51.100.5 table 1000",
		"route add 203.0.113.3 nexthop via 192.0.2.2 nexthop via 198.51.100.6 nexthop via 198.51.100.7",
		"route add 203.0.113.4 via inet6 2001:db8::2",
		"nexthop add id 1 via 198.51.100.8 dev test0",
		"nexthop add id 2 via 192.0.2.2 dev other0",
		"nexthop add id 3 group 2/1",
		"route add 203.0.113.5 nhid 1",
		"route add 203.0.113.6 nhid 3",
		"route add 203.0.113.7 nhid 2",
		"route add 203.0.113.8 via 192.0.2.2",
		"route add blackhole 203.0.113.9 table 1000",
		"route add 2001:db8:2::/48 nexthop via 2001:db8::3 nexthop via 2001:db8::4")
	defer ip(t, "route delete blackhole 203.0.113.9 table 1000")
	for _, compatible := range []string{"0", "1"} {
		must(t, os.WriteFile("/proc/sys/net/ipv4/nexthop_compat_mode", []byte(compatible), 0o600))
		wantRoutes(t, observe(t, d),
			"0.0.0.0/0 via 198.51.100.254",
			"198.51.100.0/24",
			"203.0.113.1/32 via 198.51.100.2",
			"203.0.113.2/32 via 198.51.100.5",
			"203.0.113.3/32 via 198.51.100.6",
			"203.0.113.4/32 via 2001:db8::2",
			"203.0.113.5/32 via 198.51.100.8",
			"203.0.113.6/32 via 198.51.100.8",
			"2001:db8::/64",
			"2001:db8:2::/48 via 2001:db8::3")
	}
}

func TestGroups(t *testing.T) {
	d := running(t, 1, false)
	otherInterface(t)
	join := func(name, group string) *net.UDPConn {
		on, err := net.InterfaceByName(name)
		must(t, err)
		conn, err := net.ListenMulticastUDP("udp", on, &net.UDPAddr{IP: net.ParseIP(group)})
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	want := func(texts ...string) {
		t.Helper()
		got, err := d.Groups()
		must(t, err)
		if !slices.EqualFunc(got, texts, func(a netip.Addr, text string) bool { return a.String() == text }) {
			t.Errorf("groups are %v, want %v", got, texts)
		}
	}
	v4 := join(testName, "233.252.0.1")
	join(testName, "ff05::db8:0:1")
	join("other0", "233.252.0.2")
	join("other0", "ff05::db8:0:2")
	want("224.0.0.1", "233.252.0.1", "ff02::1", "ff05::db8:0:1")
	must(t, v4.Close())
	want("224.0.0.1", "ff02::1", "ff05::db8:0:1")
}

// follow observes the interface on each signal, and only then, until it is as wanted.
func follow(t *testing.T, d *Device, what string, wanted func(Observation) bool) {
	t.Helper()
	for {
		select {
		case <-d.Changes():
			if wanted(observe(t, d)) {
				return
			}
		case <-time.After(20 * time.Second):
			t.Fatalf("no news of %q", what)
		}
	}
}

func TestChangesAreSignalled(t *testing.T) {
	otherInterface(t)
	d := running(t, 1, false)
	has := func(route string) func(Observation) bool {
		return func(o Observation) bool { return slices.Contains(routeTexts(o), route) }
	}
	for _, step := range []struct {
		command string
		wanted  func(Observation) bool
	}{
		{"link set test0 mtu 2000", func(o Observation) bool { return o.MTU == 2000 }},
		{"address add 203.0.113.200 peer 203.0.113.224/27 dev test0", func(o Observation) bool {
			return slices.Contains(o.Addresses, netip.MustParsePrefix("203.0.113.200/32"))
		}},
		{"route add 192.0.2.99 via 198.51.100.2", has("192.0.2.99/32 via 198.51.100.2")},
		{"route replace 192.0.2.99 via 198.51.100.3", has("192.0.2.99/32 via 198.51.100.3")},
		{"route replace 192.0.2.99 dev other0", func(o Observation) bool { return !has("192.0.2.99/32 via 198.51.100.3")(o) }},
		{"link set test0 down", func(o Observation) bool { return !o.Up && len(o.Routes) == 0 }},
	} {
		ip(t, step.command)
		follow(t, d, step.command, step.wanted)
	}
}

func TestForwardingIsFollowed(t *testing.T) {
	d := running(t, 1, false)
	if observe(t, d).Router {
		t.Fatal("a new interface forwards IPv6")
	}
	for _, step := range []struct{ scope, value string }{{testName, "1"}, {testName, "0"}, {"all", "1"}, {"all", "0"}} {
		must(t, os.WriteFile("/proc/sys/net/ipv6/conf/"+step.scope+"/forwarding", []byte(step.value), 0o600))
		follow(t, d, "forwarding", func(o Observation) bool { return o.Router == (step.value == "1") })
	}
}

func TestWatcherSurvivesOverflow(t *testing.T) {
	d := running(t, 1, false)
	other := open(t, Config{Name: "other0", Queues: 1})
	shrinkBuffer(t, d.watch.socket)
	must(t, other.Apply(Settings{MTU: 1500, Routes: manyPrefixes(2000)}))
	for _, mtu := range []int{2000, 3000} {
		must(t, d.Converge(Settings{MTU: mtu}))
		follow(t, d, "a new MTU", func(o Observation) bool { return o.MTU == mtu })
	}
}

func TestAChangeRightAfterAnOverflowIsSignalled(t *testing.T) {
	d, other := open(t, Config{Name: testName, Queues: 1}), open(t, Config{Name: "other0", Queues: 1})
	w, err := openWatcher(&d.index)
	must(t, err)
	defer w.socket.Close()
	shrinkBuffer(t, w.socket)
	must(t, other.Apply(Settings{MTU: 1500, Routes: manyPrefixes(100)}))
	buffer := make([]byte, 32<<10)
	if w.take(buffer); len(w.changes) == 0 {
		t.Fatal("the overflow was not signalled")
	}
	<-w.changes

	ip(t, "link set test0 mtu 2000")
	defer time.AfterFunc(5*time.Second, func() { _ = w.socket.Close() }).Stop()
	for len(w.changes) == 0 {
		if !w.take(buffer) {
			t.Fatal("the change was not signalled")
		}
	}
}

func shrinkBuffer(t *testing.T, socket *os.File) {
	t.Helper()
	raw, err := socket.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) {
		must(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 1))
	}))
}
