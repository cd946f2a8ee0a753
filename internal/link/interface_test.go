package link

import (
	"net/netip"
	"slices"
	"testing"

	"ipoibd/internal/config"
)

func prefixes(texts ...string) (parsed []netip.Prefix) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParsePrefix(text))
	}
	return parsed
}

func TestOnlyUncoveredPrefixesGetRoutes(t *testing.T) {
	got := settingsOf(config.Config{
		Addresses: prefixes("198.51.100.1/25", "2001:db8::1/128"),
		Peers: []config.Peer{
			{Prefixes: prefixes("198.51.100.2/32", "198.51.100.64/26", "198.51.100.0/24", "fe80::2/128")},
			{Prefixes: prefixes("198.51.100.200/32", "2001:db8::3/128")},
		},
	}).Routes
	if want := prefixes("198.51.100.0/24", "198.51.100.200/32", "2001:db8::3/128"); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
