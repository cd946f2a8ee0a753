package datapath

import (
	"math/rand/v2"
	"net/netip"
	"testing"
)

func TestPrefixTableAgainstAList(t *testing.T) {
	rng := rand.New(rand.NewPCG(4391, 4755))
	randomAddr := func() netip.Addr {
		var b [16]byte
		for i := range b {
			b[i] = 0x81 * byte(rng.IntN(2)) // few values, so that prefixes nest
		}
		if rng.IntN(2) == 0 {
			return netip.AddrFrom4([4]byte(b[:]))
		}
		return netip.AddrFrom16(b)
	}
	for range 100 {
		var table PrefixTable[int]
		var list []netip.Prefix
		for i := range rng.IntN(30) {
			addr := randomAddr()
			list = append(list, netip.PrefixFrom(addr, rng.IntN(addr.BitLen()+1)))
			table.Insert(list[i], i)
		}
		for range 100 {
			addr, want := randomAddr(), -1
			for i, prefix := range list {
				if prefix.Contains(addr) && (want < 0 || prefix.Bits() >= list[want].Bits()) {
					want = i
				}
			}
			if got, found := table.Lookup(addr); found != (want >= 0) || found && got != want {
				t.Fatalf("%v in %v: entry %d, %t, not %d", addr, list, got, found, want)
			}
		}
	}
}
