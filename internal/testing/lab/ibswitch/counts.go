package ibswitch

import "maps"

// Counts is what has crossed the switch. The lab's adapters send it all that is for subnet
// administration, even on the manager's own port, but nothing else that is for their own LIDs.
type Counts struct {
	Requests  map[Request]int // to subnet administration, resent ones included
	Delivered map[Delivery]int
	Dropped   map[Drop]int
}

// Request is a kind of request to subnet administration from one port.
type Request struct {
	From      Port
	Method    Method
	Attribute Attribute
}

// Delivery is a kind of packet that left by one port. Subnet management is not counted.
type Delivery struct {
	To   Port
	DLID LID
}

// Drop is why a packet went nowhere.
type Drop string

// The reasons.
const (
	Malformed    Drop = "malformed"
	NoRoute      Drop = "no route"
	PortNotReady Drop = "port not ready"
)

// PathQueries counts a port's requests for a path.
func (c Counts) PathQueries(from Port) int {
	return c.Requests[Request{from, Get, PathRecord}] + c.Requests[Request{from, GetTable, PathRecord}]
}

// Joins counts a port's requests to join a multicast group.
func (c Counts) Joins(from Port) int { return c.Requests[Request{from, Set, MCMemberRecord}] }

// Leaves counts a port's requests to leave a multicast group.
func (c Counts) Leaves(from Port) int { return c.Requests[Request{from, Delete, MCMemberRecord}] }

// Since returns what has been added to earlier counts.
func (c Counts) Since(earlier Counts) Counts {
	return Counts{
		Requests:  growth(c.Requests, earlier.Requests),
		Delivered: growth(c.Delivered, earlier.Delivered),
		Dropped:   growth(c.Dropped, earlier.Dropped),
	}
}

func growth[K comparable](now, earlier map[K]int) map[K]int {
	grown := map[K]int{}
	for key, n := range now {
		if n > earlier[key] {
			grown[key] = n - earlier[key]
		}
	}
	return grown
}

// Counts returns a copy of the counts since the switch was made.
func (s *Switch) Counts() Counts {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Counts{maps.Clone(s.counts.Requests), maps.Clone(s.counts.Delivered), maps.Clone(s.counts.Dropped)}
}
