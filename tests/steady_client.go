// The Go twin of steady_client.py. It is built from within the module in examples/go.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"segmentd.example/lookup/segments"
)

const (
	callers = 8
	pause   = 5 * time.Millisecond
)

func main() {
	target, account, listener := os.Args[1], os.Args[2], os.Args[3]
	deadline, err := time.ParseDuration(os.Args[4] + "ms")
	if err != nil {
		log.Fatal(err)
	}
	client, err := segments.Connect(target, account, "", deadline)
	if err != nil {
		log.Fatal(err)
	}
	for range callers {
		go func() {
			for {
				found, err := client.Lookup(context.Background(), []string{listener})
				if err != nil {
					fmt.Printf("failed: %q\n", err)
				} else {
					slices.Sort(found)
					fmt.Println(strings.Join(found, " "))
				}
				time.Sleep(pause)
			}
		}()
	}
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		log.Fatal(err)
	}
}
