package mad

// Codec moves fields between a Go value and its wire form. A format is described once, as
// a function of a Codec, and that description both encodes and decodes. Offsets are
// constants of the format, so no received byte can lead out of bounds.
type Codec struct {
	wire   []byte
	encode bool
}

// Encoder returns a Codec that writes fields into wire, which must be zeroed.
func Encoder(wire []byte) Codec { return Codec{wire: wire, encode: true} }

// Decoder returns a Codec that reads fields from wire.
func Decoder(wire []byte) Codec { return Codec{wire: wire} }

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Field moves a big-endian integer of width bits that starts at the given byte and bit,
// where bit 0 is the most significant. Encoding drops the bits that do not fit.
func Field[T unsigned](c Codec, offset, bit, width int, value *T) {
	if !c.encode {
		*value = 0
	}
	for i := range width {
		at, weight := offset*8+bit+i, width-1-i
		if c.encode {
			c.wire[at/8] |= byte(*value>>weight&1) << (7 - at%8)
		} else {
			*value |= T(c.wire[at/8]>>(7-at%8)&1) << weight
		}
	}
}

// Flag moves one bit.
func Flag(c Codec, offset, bit int, value *bool) {
	var n uint8
	if *value {
		n = 1
	}
	Field(c, offset, bit, 1, &n)
	*value = n == 1
}

// Bytes moves len(value) bytes.
func Bytes(c Codec, offset int, value []byte) {
	wire := c.wire[offset : offset+len(value)]
	if c.encode {
		copy(wire, value)
	} else {
		copy(value, wire)
	}
}
