package neighbour

import (
	"net/netip"
	"testing"
	"time"

	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// request builds another node's request for host 1.
func request(ip netip.Addr, link wire.LinkAddr) (wire.EtherType, []byte) {
	if ip.Is4() {
		return wire.TypeARP, wire.ARP{Sender: link, SenderIP: ip, TargetIP: v4.ip(1)}.Bytes()
	}
	m := wire.ND{Source: ip, Destination: wire.SolicitedNode(v6.ip(1)), Target: v6.ip(1), Link: link}
	return wire.TypeIPv6, m.Bytes()
}

func TestUnwelcomeRequestsAreCountedAndIgnored(t *testing.T) {
	eachFamily(t, func(r *rig) {
		a, _ := r.acquainted()
		for _, test := range []struct {
			link    wire.LinkAddr
			from    verbs.GID
			refuses bool
			reason  stats.Drop
		}{
			{place(3, 30), place(3, 0).GID, true, stats.DropNotAllowed},
			{place(3, 30), place(4, 0).GID, false, stats.DropSpoofed},
			{place(1, 10), verbs.GID{}, false, stats.DropOwnMulticast},
		} {
			a.refuses = test.refuses
			for host := range byte(3) { // our own address, a known one and a new one
				typ, payload := request(r.ip(1+host), test.link)
				a.Receive(r.now, typ, payload, test.from)
			}
			a.saw("")
			a.asked(r.now, "")
			if n := a.cfg.Stats.RxDrops[test.reason].Load(); n != 3 {
				r.Errorf("%v: counted %d", test.reason, n)
			}
		}
	})
}

func TestImpossibleSendersAreMalformed(t *testing.T) {
	eachFamily(t, func(r *rig) {
		a, _ := r.pair()
		group := netip.IPv6LinkLocalAllNodes()
		if r.family == v4 {
			group = netip.MustParseAddr("255.255.255.255")
		}
		for ip, link := range map[netip.Addr]wire.LinkAddr{
			group:   place(2, 20),
			r.ip(2): place(2, verbs.MulticastQPN),
			r.ip(3): {QPN: 20, GID: wire.Groups{PKey: testPKey}.Broadcast()},
			r.ip(4): {QPN: 20},
		} {
			if typ, payload := request(ip, link); a.Receive(r.now, typ, payload, verbs.GID{}) {
				r.Errorf("accepted %v at %v", ip, link)
			}
		}
		if _, payload := request(r.ip(2), place(2, 20)); a.Receive(r.now, wire.TypeIPv4, payload, verbs.GID{}) {
			r.Error("accepted a frame of another type")
		}
		a.asked(r.now, "")
	})
}

func TestARPForOthersOnlyUpdates(t *testing.T) {
	r := newRig(t, v4)
	a, _ := r.acquainted()
	for _, m := range []wire.ARP{
		{Sender: place(3, 30), SenderIP: r.ip(3), TargetIP: r.ip(9)},
		{Reply: true, Sender: place(3, 30), SenderIP: r.ip(3), TargetIP: r.ip(1)},
		{Sender: place(3, 30), SenderIP: r.ip(2), TargetIP: r.ip(9)},
	} {
		a.Receive(r.now, wire.TypeARP, m.Bytes(), verbs.GID{})
	}
	a.saw("resolved 2 at 30")
	a.asked(r.now, "")
}

func TestProbesAreAnswered(t *testing.T) {
	t.Run("ARP", func(t *testing.T) {
		r := newRig(t, v4)
		a, _ := r.pair()
		typ, payload := request(netip.IPv4Unspecified(), place(3, 30))
		a.Receive(r.now, typ, payload, place(3, 30).GID)
		want := wire.ARP{
			Reply: true, Sender: place(1, 10), SenderIP: r.ip(1), Advert: a.cfg.Self.Advert,
			Target: place(3, 30), TargetIP: netip.IPv4Unspecified(),
		}
		if got, _ := wire.ParseARP(a.sent[0].payload); got != want || a.sent[0].to != place(3, 30) {
			t.Errorf("sent %+v to %v", got, a.sent[0].to)
		}
		a.saw("")
	})
	t.Run("ND", func(t *testing.T) {
		r := newRig(t, v6)
		a, _ := r.pair()
		a.SetRouter(true)
		typ, payload := request(netip.IPv6Unspecified(), wire.LinkAddr{})
		a.Receive(r.now, typ, payload, place(3, 30).GID)
		want := wire.ND{
			Advertisement: true, Router: true, Override: true, Link: place(1, 10), Advert: a.cfg.Self.Advert,
			Source: r.ip(1), Destination: netip.IPv6LinkLocalAllNodes(), Target: r.ip(1),
		}
		if got, _ := wire.ParseND(a.sent[0].payload); got != want || a.sent[0].to.GID.String() != "ff12:601b:ffff::1" {
			t.Errorf("sent %+v to %v", got, a.sent[0].to)
		}
		a.saw("")
	})
}

func TestAdvertisementRules(t *testing.T) {
	for name, test := range map[string]struct {
		host       byte // 2 is known, 3 is being resolved, 4 is neither
		m          wire.ND
		port       byte
		saw, asked string
	}{
		"override":                  {2, wire.ND{Override: true, Link: place(3, 30)}, 3, "resolved 2 at 30", ""},
		"no override":               {2, wire.ND{Solicited: true, Link: place(3, 30)}, 3, "", "group 0s"},
		"Linux's unicast answer":    {2, wire.ND{Solicited: true}, 2, "answered 2", ""},
		"the same from elsewhere":   {2, wire.ND{Solicited: true}, 3, "", ""},
		"a proxy's first answer":    {3, wire.ND{Solicited: true, Link: place(3, 30)}, 3, "resolved 3 at 30, answered 3", ""},
		"a first answer, no option": {3, wire.ND{Solicited: true}, 3, "", ""},
		"nobody asked":              {4, wire.ND{Solicited: true, Override: true, Link: place(3, 30)}, 3, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, v6)
			a, _ := r.acquainted()
			a.resolve(3)
			a.sent = nil
			m := test.m
			m.Advertisement, m.Source, m.Destination, m.Target = true, r.ip(test.host), r.ip(1), r.ip(test.host)
			if !a.Receive(r.now, wire.TypeIPv6, m.Bytes(), place(test.port, 0).GID) {
				t.Fatal("malformed")
			}
			a.saw(test.saw)
			a.asked(r.now, test.asked)
		})
	}
}

func TestSolicitationWithoutLinkAddress(t *testing.T) {
	r := newRig(t, v6)
	a, _ := r.acquainted()
	for _, host := range []byte{2, 3} { // only the first is known
		m := wire.ND{Source: r.ip(host), Destination: r.ip(1), Target: r.ip(1)}
		a.Receive(r.now, wire.TypeIPv6, m.Bytes(), verbs.GID{})
	}
	a.saw("")
	a.asked(r.now, "direct 0s")
}

func FuzzReceive(f *testing.F) {
	for _, ip := range []netip.Addr{v4.ip(2), v6.ip(2), v4.ip(1), netip.IPv4Unspecified()} {
		typ, payload := request(ip, place(2, 21))
		f.Add(typ == wire.TypeARP, payload)
	}
	f.Fuzz(func(t *testing.T, arp bool, payload []byte) {
		r, typ := newRig(t, v6), wire.TypeIPv6
		if arp {
			r.family, typ = v4, wire.TypeARP
		}
		r.limit = 2
		a, _ := r.acquainted()
		a.resolve(3)
		a.Receive(r.now, typ, payload, verbs.GID{})
		r.pass(time.Minute) // fails if we send anything malformed
		a.checkBooks()
	})
}
