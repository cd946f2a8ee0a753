package printable

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

const hostile = "a\n\x1b[2J\x7f\u009b\u202e\U000e0001"

func TestLine(t *testing.T) {
	if got, want := Line(hostile+"\xff é'\""), `a\n\x1b[2J\x7f\u009b\u202e\U000e0001\xff é'"`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzPrintable(f *testing.F) {
	f.Add(hostile)
	f.Fuzz(func(t *testing.T, text string) {
		document, _ := json.Marshal(text)
		document = JSON(document)
		if strings.ContainsFunc(Line(text)+string(document), func(r rune) bool { return !strconv.IsPrint(r) }) {
			t.Errorf("%q or %q is not printable", Line(text), document)
		}
		var back string
		if err := json.Unmarshal(document, &back); err != nil || utf8.ValidString(text) && back != text {
			t.Errorf("%q came back as %q, %v", text, back, err)
		}
	})
}
