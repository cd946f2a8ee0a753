//go:build lab

package examples_test

import (
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

func TestEmbedCarriesAPacket(t *testing.T) {
	binary := buildEmbed(t)
	guest := lab.Single(t, lab.Options{})
	out := guest.Run("%s -device rxe0 -gid %v", guest.Install(binary), guest.Addr())
	t.Log(out)
	for _, want := range []string{
		"60000 bytes went from 198.51.100.1 to 198.51.100.2",
		`ipoibd_peer_state{peer="198.51.100.1",state="up"} 1`,
	} {
		if !strings.Contains(out, want) {
			t.Errorf("no %q", want)
		}
	}
}
