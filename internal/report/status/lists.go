package status

// FillLists makes every list of s an array in JSON, never null.
func FillLists(s *Status) {
	s.Problems, s.Addresses = orEmpty(s.Problems), orEmpty(s.Addresses)
	s.Groups, s.Peers = orEmpty(s.Groups), orEmpty(s.Peers)
	for i := range s.Peers {
		peer := &s.Peers[i]
		peer.Prefixes, peer.Extensions = orEmpty(peer.Prefixes), orEmpty(peer.Extensions)
	}
}

func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
