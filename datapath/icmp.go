package datapath

import (
	"golang.org/x/time/rate"

	"ipoibd/internal/packet"
	"ipoibd/internal/report/stats"
)

const icmpPerSecond, icmpBurst = 100, 50

// icmpSource tells the host why its packets were dropped.
type icmpSource struct {
	*half
	// The two kinds must not starve each other.
	tooBigLimit, unreachableLimit *rate.Limiter
	// record is an offload header that stays empty, then room for one error.
	record []byte
}

func newICMPSource(h *half) icmpSource {
	return icmpSource{
		half:             h,
		tooBigLimit:      rate.NewLimiter(icmpPerSecond, icmpBurst),
		unreachableLimit: rate.NewLimiter(icmpPerSecond, icmpBurst),
		record:           make([]byte, packet.OffloadLen+packet.MaxErrorLen),
	}
}

func (s *icmpSource) tooBig(dropped []byte, mtu int) {
	s.tell(s.tooBigLimit, packet.TooBig(s.record[packet.OffloadLen:], dropped, mtu))
}

func (s *icmpSource) unreachable(dropped []byte) {
	s.tell(s.unreachableLimit, packet.Unreachable(s.record[packet.OffloadLen:], dropped))
}

// tell writes the error of n bytes that stands in the record.
func (s *icmpSource) tell(limit *rate.Limiter, n int) {
	switch {
	case n == 0:
	case !limit.AllowN(s.now, 1):
		s.stats.Count(stats.EventICMPLimited)
	default:
		s.stats.Count(stats.EventICMPSent)
		s.write(s.record[:packet.OffloadLen+n])
	}
}
