package fake

// Personality is a way in which adapters differ. The zero value is a forgiving one.
type Personality struct {
	Name     string
	SoftRoCE bool

	LastWQEEvents   int  // how often a QP in error raises Last WQE Reached
	LosesHeldBuffer bool // an SRQ buffer that holds half a message is never flushed
	Strict          bool // see Hardware
	NoSRQ           bool // MaxSRQ is zero
	SRQFails        bool // MaxSRQ is not zero, but CreateSRQ fails
}

// The adapters that are modelled.
var (
	// RXE612 is SoftRoCE in Linux 6.12.
	RXE612 = Personality{Name: "rxe6.12", SoftRoCE: true, LastWQEEvents: 3, LosesHeldBuffer: true}
	// RXE61 is SoftRoCE in Linux 6.1.
	RXE61 = Personality{Name: "rxe6.1", SoftRoCE: true}
	// Hardware takes every liberty that some real adapter takes. It flushes sends only on a
	// QP that reached RTS, refuses RESET to ERR, removes the completions of a destroyed QP
	// from their CQ, and fails an oversized datagram.
	Hardware = Personality{Name: "hardware", LastWQEEvents: 1, Strict: true}
	// NoSRQ is Hardware that reports no shared receive queues.
	NoSRQ = Personality{Name: "no-srq", Strict: true, NoSRQ: true}
	// BrokenSRQ is Hardware that reports them but cannot make one.
	BrokenSRQ = Personality{Name: "broken-srq", Strict: true, SRQFails: true}
)

// Personalities returns all of the above.
func Personalities() []Personality { return []Personality{RXE612, RXE61, Hardware, NoSRQ, BrokenSRQ} }
