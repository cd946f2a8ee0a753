package config

import "net/netip"

// draft is a Config in the making. Its lists remember where each entry was given.
type draft struct {
	Config
	addresses, allow []given[netip.Prefix]
	peers            []given[peerEntry]
}
