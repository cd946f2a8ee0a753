package wire

import (
	"math/rand/v2"
	"net/netip"
	"testing"

	"ipoibd/verbs"
)

func TestGroupsApart(t *testing.T) {
	groups := Groups{PKey: 0x0012, Apart: true}
	const broadcast = "ff12:491b:8012::ffff:ffff"
	if got := groups.Broadcast().String(); got != broadcast {
		t.Errorf("the broadcast group is %s", got)
	}
	for group, want := range map[string]string{
		"224.0.0.251": broadcast, "ff02::1": broadcast, "ff02::1:ff00:7": broadcast,
		"233.252.0.1": "ff12:491b:8012::14", "233.252.0.2": "ff12:491b:8012::17", "ff05::db8:0:1": "ff12:491b:8012::e",
	} {
		if got := groups.Multicast(netip.MustParseAddr(group)).String(); got != want {
			t.Errorf("%s is carried by %s, want %s", group, got, want)
		}
	}
}

func TestALinkApartHasFewGroupsAndNoneOfTheKernels(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	ours, kernels := map[verbs.GID]bool{}, map[verbs.GID]bool{Groups{PKey: 0xffff}.Broadcast(): true}
	for range 10000 {
		var ip [16]byte
		for i := range ip {
			ip[i] = byte(random.Uint32())
		}
		ip[0], ip[12] = 0xff, 0xe0|ip[12]&0x0f
		for _, group := range []netip.Addr{netip.AddrFrom16(ip), netip.AddrFrom4([4]byte(ip[12:]))} {
			ours[Groups{PKey: 0xffff, Apart: true}.Multicast(group)] = true
			kernels[Groups{PKey: 0xffff}.Multicast(group)] = true
		}
	}
	if len(ours) != ApartGroups+1 {
		t.Errorf("the link has %d groups", len(ours))
	}
	for mgid := range ours {
		if kernels[mgid] {
			t.Errorf("%v is also the kernel's", mgid)
		}
	}
}
