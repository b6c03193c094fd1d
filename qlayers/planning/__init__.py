"""Turning a state and a reader into a plan. Every choice by size or device is made here."""
