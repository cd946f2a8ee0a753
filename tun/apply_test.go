package tun

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ipoibd/internal/testing/hosttest"
)

// global leaves out the link-local address, which the kernel picks.
func global(addresses []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(addresses), func(p netip.Prefix) bool { return p.Addr().IsLinkLocalUnicast() })
}

func routeTexts(o Observation) (texts []string) {
	for _, r := range o.Routes {
		switch {
		case r.Via.IsValid():
			texts = append(texts, fmt.Sprint(r.Destination, " via ", r.Via))
		case !r.Destination.Addr().IsLinkLocalUnicast():
			texts = append(texts, r.Destination.String())
		}
	}
	return texts
}

func wantRoutes(t *testing.T, o Observation, want ...string) {
	t.Helper()
	if got := routeTexts(o); !slices.Equal(got, want) {
		t.Errorf("routes are\n%q, want\n%q", got, want)
	}
}

func TestAddressesCanBeBoundAtOnceWithoutCarrier(t *testing.T) {
	must(t, open(t, Config{Name: testName, Queues: 1}).Apply(usual()))
	for _, prefix := range usual().Addresses {
		conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: prefix.Addr().AsSlice()})
		must(t, err)
		must(t, conn.Close())
	}
}

func TestApplyChangesOnlyWhatIsOurs(t *testing.T) {
	d := running(t, 1, false)
	ip(t, "address add 198.51.100.77/24 dev test0", "route add 192.0.2.0/25 via 198.51.100.2",
		"route add 192.0.2.128/25 dev test0", "route add 2001:db8:7::/48 dev test0")
	next := Settings{
		MTU:       9000,
		Addresses: prefixes("198.51.100.5/24", "198.51.100.77/24", "2001:db8::1/80"),
		Routes:    prefixes("203.0.113.128/25", "192.0.2.128/25", "2001:db8::/64", "2001:db8::/64"),
	}
	must(t, d.Apply(next))
	o := observe(t, d)
	if !slices.Equal(global(o.Addresses), next.Addresses) || o.MTU != next.MTU {
		t.Errorf("addresses are %v and the MTU is %d", o.Addresses, o.MTU)
	}
	wantRoutes(t, o, "192.0.2.0/25 via 198.51.100.2", "192.0.2.128/25", "198.51.100.0/24", "203.0.113.128/25",
		"2001:db8::/64", "2001:db8::/80", "2001:db8:7::/48")

	must(t, d.Apply(Settings{MTU: 9000}))
	wantRoutes(t, observe(t, d), "192.0.2.0/25 via 198.51.100.2", "192.0.2.128/25", "198.51.100.0/24", "2001:db8:7::/48")
}

func TestFailedApplyChangesNothing(t *testing.T) {
	d := running(t, 1, false)
	otherInterface(t)
	ip(t, "route add 192.0.2.128/25 via 198.51.100.2", "address add 2001:db8:9::1/64 dev test0")
	before := observe(t, d)
	err := d.Apply(Settings{
		MTU:       1000,
		Addresses: prefixes("203.0.113.200/25"),
		Routes:    prefixes("2001:db8:2::/48", "192.0.2.0/24"),
	})
	wantError(t, err, "route to 192.0.2.0/24", "already has another")
	after := observe(t, d)
	if after.MTU != before.MTU || !slices.Equal(global(after.Addresses), global(before.Addresses)) {
		t.Errorf("the interface went from %+v to %+v", before.State, after.State)
	}
	wantRoutes(t, after, routeTexts(before)...)
}

func TestFailedApplySparesRoutesThatNeedAnOldAddress(t *testing.T) {
	otherInterface(t)
	for want, bad := range map[string]Settings{
		"add address": {MTU: 1500, Addresses: prefixes("2001:db8::1/64")},
		"add a route": {MTU: 1500, Addresses: prefixes("203.0.113.1/24"), Routes: prefixes("192.0.2.0/24")},
	} {
		t.Run(want, func(t *testing.T) {
			d := open(t, Config{Name: testName, Queues: 1})
			setIPv6(t, "disable_ipv6", "1")
			must(t, d.Apply(Settings{MTU: 1500, Addresses: prefixes("198.51.100.1/24")}))
			ip(t, "route add 192.0.2.128/25 via 198.51.100.2 src 198.51.100.1")
			wantError(t, d.Apply(bad), want)
			wantRoutes(t, observe(t, d), "192.0.2.128/25 via 198.51.100.2", "198.51.100.0/24")
		})
	}
}

func TestFailedApplyLeavesADownInterfaceAsItWas(t *testing.T) {
	otherInterface(t)
	d := open(t, Config{Name: testName, Queues: 1})
	old := Settings{MTU: 1500, Addresses: prefixes("198.51.100.1/24")}
	must(t, d.Apply(old))
	ip(t, "link set test0 down")
	err := d.Apply(Settings{MTU: 9000, Addresses: prefixes("203.0.113.1/24"), Routes: prefixes("192.0.2.0/24")})
	wantError(t, err, "already has another")
	if o := observe(t, d); strings.Contains(err.Error(), "undoing") || o.Up || o.MTU != old.MTU || !slices.Equal(o.Addresses, old.Addresses) {
		t.Errorf("after %q the interface is %+v", err, o)
	}
}

func TestConvergeRepairsWhatLacksReports(t *testing.T) {
	d := running(t, 1, false)
	for damage, want := range map[string]string{
		"link set test0 down":                    "down",
		"link set test0 mtu 1000":                "MTU is 1000",
		"address flush dev test0":                "address 198.51.100.1/24",
		"route delete 2001:db8:1::/48 dev test0": "route to 2001:db8:1::/48",
		"route delete 198.51.100.0/24 dev test0": "route to 198.51.100.0/24",
	} {
		ip(t, damage)
		if got := observe(t, d).Lacks(usual()); !strings.Contains(got, want) {
			t.Errorf("after %q the interface lacks %q", damage, got)
		}
		must(t, d.Converge(usual()))
		if got := observe(t, d).Lacks(usual()); got != "" {
			t.Errorf("after the repair of %q the interface lacks %q", damage, got)
		}
	}
}

func linkLocal(o Observation) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(o.Addresses), func(p netip.Prefix) bool { return !p.Addr().IsLinkLocalUnicast() })
}

func TestLinkLocalAddressIsRestored(t *testing.T) {
	d := running(t, 1, false)
	hosttest.Eventually(t, "the kernel has made one", func() bool { return len(linkLocal(observe(t, d))) == 1 })
	before := linkLocal(observe(t, d))
	ip(t, "address flush dev test0 scope link")
	if got := observe(t, d).Lacks(usual()); !strings.Contains(got, "link-local") {
		t.Errorf("the interface lacks %q", got)
	}
	must(t, d.Converge(usual()))
	if o := observe(t, d); !slices.Equal(linkLocal(o), before) || o.Lacks(usual()) != "" {
		t.Errorf("%v became %v, and the interface lacks %q", before, linkLocal(o), o.Lacks(usual()))
	}

	ip(t, "address flush dev test0")
	d.linkLocal = netip.Prefix{} // as in a run that adopts the interface now
	must(t, d.Converge(usual()))
	if o := observe(t, d); len(linkLocal(o)) != 1 {
		t.Errorf("addresses are %v", o.Addresses)
	}
}

func TestNoLinkLocalAddressWhereTheKernelMakesNone(t *testing.T) {
	s := Settings{MTU: 1500, Addresses: prefixes("198.51.100.1/24")}
	for _, setting := range []string{"disable_ipv6", "addr_gen_mode"} {
		t.Run(setting, func(t *testing.T) {
			d := running(t, 1, false)
			setIPv6(t, setting, "1")
			ip(t, "address flush dev test0")
			must(t, d.Converge(s))
			if o := observe(t, d); len(linkLocal(o)) != 0 || o.Lacks(s) != "" {
				t.Errorf("addresses are %v, and the interface lacks %q", o.Addresses, o.Lacks(s))
			}
		})
	}
}

func TestRemediesForDisabledIPv6(t *testing.T) {
	d := open(t, Config{Name: testName, Queues: 1})
	setIPv6(t, "disable_ipv6", "1")
	wantError(t, d.Apply(usual()), "net.ipv6.conf.test0.disable_ipv6", "net.ipv6.conf.default.disable_ipv6")
	setIPv6(t, "disable_ipv6", "0")
	must(t, d.Apply(usual()))

	prefix := netip.MustParsePrefix("2001:db8::1/64")
	wantError(t, withRemedy(unix.EACCES, prefix, "ib0.8001"), "conf.ib0/8001.disable_ipv6")
	wantError(t, withRemedy(unix.EOPNOTSUPP, prefix, testName), "ipv6.disable=1")
}

func manyPrefixes(count int) (many []netip.Prefix) {
	for i := range count {
		many = append(many, netip.MustParsePrefix(fmt.Sprintf("2001:db8:f:%x::/64", i)))
	}
	return many
}

func TestTenThousandRoutes(t *testing.T) {
	d := running(t, 1, false)
	s := usual()
	few := len(routeTexts(observe(t, d)))
	s.Routes = append(s.Routes, manyPrefixes(10000)...)
	must(t, d.Apply(s))
	if got := len(routeTexts(observe(t, d))); got != few+10000 {
		t.Errorf("%d routes after adding 10000 to %d", got, few)
	}
	must(t, d.Apply(usual()))
	if got := len(routeTexts(observe(t, d))); got != few {
		t.Errorf("%d routes are left, want %d", got, few)
	}
}

func TestManyRefusals(t *testing.T) {
	d := running(t, 1, false)
	other := open(t, Config{Name: "other0", Queues: 1})
	s := Settings{MTU: 1500, Routes: manyPrefixes(320)}
	must(t, other.Apply(s))
	wantError(t, d.Apply(s), "route to 2001:db8:f::/64", "already has another")
	if lacks := observe(t, d).Lacks(usual()) + observe(t, other).Lacks(s); lacks != "" {
		t.Error(lacks)
	}
}
